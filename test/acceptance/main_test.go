// Package acceptance runs wakeproxy's own image on real nodes, by the commands in the manual.
package acceptance

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

const (
	gettingStarted = "docs/getting-started.md"
	guides         = "docs/guides.md"
	operations     = "docs/operations.md"
	replacing      = "docs/replacing-kube-proxy.md"
)

func TestMain(m *testing.M) {
	nodes.BootIfAsked()
	lab.Main(m, machineStaysAsItIs, nodes.Prepare, lab.BuildLastRelease)
}

// machineStaysAsItIs fails the run if it changed a setting that kubelet or a proxy would like to change.
func machineStaysAsItIs(t lab.T) {
	read := func() map[string]string {
		values := map[string]string{}
		for _, path := range []string{
			"/proc/sys/vm/overcommit_memory", "/proc/sys/vm/panic_on_oom", "/proc/sys/kernel/panic", "/proc/sys/kernel/panic_on_oops",
			"/proc/sys/kernel/keys/root_maxkeys", "/proc/sys/kernel/keys/root_maxbytes", "/proc/sys/kernel/hostname",
			"/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv4/conf/all/route_localnet",
			"/proc/sys/net/netfilter/nf_conntrack_max", "/sys/module/nf_conntrack/parameters/hashsize",
		} {
			// A module's settings are missing until it is loaded.
			if text, err := os.ReadFile(path); err == nil {
				values[path] = string(text)
			}
		}
		return values
	}
	before := read()
	t.Cleanup(func() {
		after := read()
		for path := range maps.Keys(before) {
			if after[path] != before[path] {
				t.Errorf("the machine's %s was %q, and is now %q", path, before[path], after[path])
			}
		}
	})
}

// A site is a cluster and its operator, as one test sees them. It works in one namespace.
type site struct {
	*nodes.Cluster
	operator  *nodes.Operator
	t         *testing.T
	namespace string
}

func newSite(t *testing.T) *site {
	c := nodes.New(t)
	t.Logf("the nodes have cgroup v%d and v%d", c.Nodes[0].Cgroups, c.Nodes[1].Cgroups)
	return &site{Cluster: c, operator: c.NewOperator(t), t: t, namespace: metav1.NamespaceDefault}
}

// together runs subtests at once, each in a namespace of its name. They mostly wait.
func (s *site) together(tests map[string]func(*site)) {
	inNamespaces := map[string]func(*site){}
	for name, test := range tests {
		inNamespaces[name] = func(s *site) { test(s.inNew(name)) }
	}
	s.atOnce(inNamespaces)
}

// atOnce runs subtests side by side, in the site's namespace.
func (s *site) atOnce(tests map[string]func(*site)) {
	var wg sync.WaitGroup
	for name, test := range tests {
		wg.Go(func() {
			s.t.Run(name, func(t *testing.T) {
				own := *s
				own.t = t
				test(&own)
			})
		})
	}
	wg.Wait()
}

// inNew creates a namespace, and returns the same site in it.
func (s *site) inNew(namespace string) *site {
	s.t.Helper()
	s.Kubectl(s.t, "", "create", "namespace", namespace)
	return s.in(namespace)
}

// in returns the same site in another namespace.
func (s *site) in(namespace string) *site {
	other := *s
	other.namespace = namespace
	return &other
}

func (s *site) follow(page, heading string) string {
	s.t.Helper()
	return s.operator.Follow(s.t, page, heading)
}

func (s *site) kubectl(args ...string) string {
	s.t.Helper()
	return s.Kubectl(s.t, "", append([]string{"--namespace", s.namespace}, args...)...)
}

func (s *site) wakeproxy(args string) string {
	s.t.Helper()
	return s.operator.Run(s.t, "wakeproxy "+args+" --namespace "+s.namespace)
}

// apply takes a file of testdata.
func (s *site) apply(file string) {
	s.t.Helper()
	s.kubectl("apply", "-f", filepath.Join(lab.Root(), "test", "acceptance", "testdata", file))
}

func (s *site) eventually(check func() error) {
	s.t.Helper()
	lab.Within(s.t, nodes.Patience, check)
}

// echoDeployment returns pods that answer as the lab's endpoints do, on a node or, for "", on any.
func echoDeployment(name string, replicas int32, node string) *appsv1.Deployment {
	d := lab.Deployment(name, replicas, nil)
	d.Spec.Template.Spec.NodeName = node
	container := &d.Spec.Template.Spec.Containers[0]
	container.Image = "echo:lab"
	container.StartupProbe = &corev1.Probe{PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 300}
	container.StartupProbe.TCPSocket = &corev1.TCPSocketAction{Port: intstr.FromInt32(8081)}
	return d
}

func (s *site) create(d *appsv1.Deployment) {
	s.t.Helper()
	_, err := s.AppsV1().Deployments(s.namespace).Create(context.Background(), d, lab.Create)
	lab.Must(s.t, err)
}

func (s *site) awaitPods(app string, count int) []corev1.Pod {
	s.t.Helper()
	return s.AwaitPods(s.t, s.namespace, "app="+app, count)
}

// deploy creates a Deployment, and returns its pods once they are ready.
func (s *site) deploy(d *appsv1.Deployment) []corev1.Pod {
	s.t.Helper()
	s.create(d)
	return s.awaitPods(d.Name, int(*d.Spec.Replicas))
}

// client starts a pod on a node, and returns a client inside it that waits for a wake.
func (s *site) client(name, node string) lab.Client {
	s.t.Helper()
	return s.Inside(s.t, s.deploy(echoDeployment(name, 1, node))[0]).Waiting(nodes.Patience)
}

func (s *site) outside() lab.Client { return lab.Client{Host: s.Outside, Timeout: nodes.Patience} }

// expose creates a Service for the Deployment of the same name, and returns its address.
func (s *site) expose(service lab.Service) string {
	s.t.Helper()
	service.Namespace = s.namespace
	service.Edit = func(o *corev1.Service) { o.Spec.Selector = map[string]string{"app": service.Name} }
	s.PutService(s.t, service.Object())
	return service.IP + ":80"
}

// awaitAnswer waits until an address and its twin answer, and returns the two results.
func (s *site) awaitAnswer(c lab.Client, address string) (results []lab.Result) {
	s.t.Helper()
	for _, to := range lab.Twins(address) {
		var r lab.Result
		s.eventually(func() error {
			r = c.Waiting(5*time.Second).Try(lab.TCP, to)
			return r.Is(lab.Answered)
		})
		results = append(results, r)
	}
	return results
}

func (s *site) state(service string) annotation.State {
	s.t.Helper()
	object, err := s.CoreV1().Services(s.namespace).Get(context.Background(), service, lab.Get)
	lab.Must(s.t, err)
	return annotation.Parse(object.Annotations).State
}

// awaitAsleep waits until a Service sleeps, and the pods of the same name have gone.
func (s *site) awaitAsleep(name string) {
	s.t.Helper()
	s.eventually(func() error {
		if s.state(name).Asleep() {
			return nil
		}
		return notAsleep{s, name}
	})
	s.awaitPods(name, 0)
}

// notAsleep asks for the reason only when it is shown.
type notAsleep struct {
	*site
	name string
}

func (e notAsleep) Error() string {
	return fmt.Sprintf("%s is not asleep:\n%s", e.name, e.wakeproxy("status"))
}

// wake connects to a Service that sleeps. It stays connected until both of its pods are there, so that it
// cannot fall asleep again before.
func (s *site) wake(c lab.Client, name, address string) {
	s.t.Helper()
	conn, err := c.Dial(lab.TCP, lab.At(address))
	lab.Must(s.t, err)
	defer conn.Close()
	lab.Must(s.t, lab.Greeting(conn).Is(lab.Answered))
	s.awaitPods(name, 2)
}

// leftInAPI returns the placeholders and the state annotations of the whole cluster.
func (s *site) leftInAPI() (left []string) {
	s.t.Helper()
	ctx := context.Background()
	placeholders, err := s.DiscoveryV1().EndpointSlices("").List(ctx, metav1.ListOptions{LabelSelector: discoveryv1.LabelManagedBy + "=controller.wakeproxy.io"})
	lab.Must(s.t, err)
	for _, slice := range placeholders.Items {
		left = append(left, slice.Name)
	}
	services, err := s.CoreV1().Services("").List(ctx, metav1.ListOptions{})
	lab.Must(s.t, err)
	for _, service := range services.Items {
		for key := range service.Annotations {
			if strings.Contains(key, "wakeproxy.io/") && key != annotation.IdleAfter && key != annotation.Unidle {
				left = append(left, service.Name+" "+key)
			}
		}
	}
	return left
}

func (s *site) rulesOn(n *nodes.Node) string {
	return n.Run(s.t, "nft", "list", "tables") + n.Run(s.t, "iptables-nft-save") + n.Run(s.t, "ip6tables-nft-save")
}

// checkNothingIsLeft looks for wakeproxy on the nodes and in the API.
func (s *site) checkNothingIsLeft() {
	s.t.Helper()
	for _, n := range s.Nodes {
		if rules := s.rulesOn(n); strings.Contains(rules, "wakeproxy") || strings.Contains(rules, "WAKE-") {
			s.t.Errorf("%s still has:\n%s", n.Name, rules)
		}
	}
	lab.Must(s.t, lab.Equal("what is left in the API", fmt.Sprint(s.leftInAPI()), "[]"))
	const kinds = "pods,daemonsets,deployments,jobs,poddisruptionbudgets,secrets,configmaps,leases,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,namespaces"
	// Helm can return while Kubernetes is still emptying a namespace that it has deleted.
	s.eventually(func() error {
		for name := range strings.Lines(s.kubectl("get", kinds, "-A", "-o", "name")) {
			if strings.Contains(name, "wakeproxy") {
				return fmt.Errorf("this is left: %s", name)
			}
		}
		return nil
	})
}

// steadyTraffic starts new and established connections to a Service with two pods, from a pod, a node and
// outside. check ends it, and fails if any was lost or had to send its SYN again.
func (s *site) steadyTraffic() (traffic *lab.Traffic, check func()) {
	s.t.Helper()
	const pause, timeout = 100 * time.Millisecond, 30 * time.Second
	d := echoDeployment("steady", 2, "")
	s.create(d)
	address := s.expose(lab.Service{Name: d.Name, IP: "10.96.1.1", NodePort: 30001})
	pod := s.client("steady-client", "node1").Waiting(timeout)
	node := lab.Client{Host: s.Nodes[1].Host, Timeout: timeout}
	outside := s.outside().Waiting(timeout)
	s.awaitPods(d.Name, 2)
	traffic = lab.NewTraffic(s.t)
	traffic.PingPause = time.Second
	routes := map[lab.Client]string{pod: address, node: address, outside: "192.168.10.12:30001"}
	for c, to := range routes {
		s.awaitAnswer(c, to)
	}
	for c, to := range routes {
		traffic.Connections(c.WithOneSYN(), to, pause).Established(s.t, c.WithOneSYN(), to)
	}
	return traffic, func() {
		s.t.Helper()
		traffic.Let(s.t, 500)
		traffic.Finish(s.t)
		attempts, _ := traffic.Counts()
		s.t.Logf("%d attempts", attempts)
	}
}
