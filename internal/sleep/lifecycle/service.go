package lifecycle

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

type service struct {
	*corev1.Service
	// owners has the annotations that its owner has given it, and ownPolicy is what they alone say.
	owners    map[string]string
	ownPolicy *annotation.Policy
	// inherited is what it is to inherit, whatever it has stored. policy goes by that.
	inherited annotation.Defaults
	policy    *annotation.Policy
	stored    annotation.State
	// unknown is set if it has an annotation with our prefix that this version does not know.
	unknown error
	// headless Services have no address at which a connection could be held, or a label that has the nodes skip them.
	headless bool
	// passive Services wake nothing and keep nothing up: those that are headless, and those that only have ports
	// which are ignored.
	passive bool
	// selects has the workloads whose pods are its endpoints.
	selects []Ref
	// targets are what it would put to sleep; if it has none, noTargets says why.
	targets   []Ref
	noTargets error
	// companions sleep and wake with its targets, and do not serve it.
	companions []Ref
	// recorded has the workloads whose counts it has stored.
	recorded []Ref
	// siblings are the other Services that use what it would put to sleep or has, and the other members of its unit.
	siblings []*service
	// targetsInDoubt, unless it is nil, says why they may be woken but not put to sleep.
	targetsInDoubt error
	// keptByOperator, unless it is nil, names a workload that it selects and that is left to its operator.
	keptByOperator error
	// podBindings names the TargetGroupBindings that send to its pods.
	podBindings []string
	// pausedBy is itself if it is paused, or else a Service with the same workload that is.
	pausedBy *service
	// atZero is set if every target is known to have no replicas.
	atZero bool
	// uses has targets, and whatever else it selects or has recorded, apart from companions.
	uses  []Ref
	ready bool
	// nodes has those with an endpoint that can be in use.
	nodes []string
	// someEndpoints has the first address of each slice.
	someEndpoints []netip.Addr
	targetPorts   []targetPort
	placeholders  []*discoveryv1.EndpointSlice
	dependents    []*service

	// The rest is filled in as the decision is made.
	memory   *serviceMemory
	standing standing
	whyAwake error
	status   Status
	// failure is what keeps it from waking, or a command from being done.
	failure error
	// sleepFailure is why its sleep has just failed to begin.
	sleepFailure error
	progress     Progress
	// lastWakeFailure and lastSleepFailure are the messages of past Events, for the command Describe.
	lastWakeFailure, lastSleepFailure string
}

func (s *service) key() string { return s.Namespace + "/" + s.Name }

func (s *service) annotated() bool { return Concerns(s.Service) || len(s.inherited) > 0 }

// sleepers returns all that its sleep scales.
func (s *service) sleepers() []Ref { return slices.Concat(s.targets, s.companions) }

// Concerns reports whether a Service has any annotation that the lifecycle reads or writes.
func Concerns(s *corev1.Service) bool { return annotation.Any(s.Annotations) }

func (s *service) addSlice(slice *Slice) {
	if slice.Placeholder != nil {
		s.placeholders = append(s.placeholders, slice.Placeholder)
	}
	s.ready = s.ready || slice.ready
	s.someEndpoints = append(s.someEndpoints, slice.firstEndpoint)
	s.targetPorts = append(s.targetPorts, slice.targetPorts...)
	for _, node := range slice.nodes {
		s.nodes = append(s.nodes, node.Value())
	}
}
