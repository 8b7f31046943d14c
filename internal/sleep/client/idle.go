package client

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	"k8s.io/client-go/util/retry"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/rules"
)

// withdrawTimeout is for taking a request back, after the command's own time has run out.
const withdrawTimeout = 10 * time.Second

// Idle has the controller put Services to sleep, used or not, and waits for that until ctx ends. It calls
// asleep, one at a time, for each that is. One that cannot sleep does not keep the others from it.
func (c *Client) Idle(ctx context.Context, names []rules.Name, asleep func(rules.Name)) error {
	var mu sync.Mutex
	return inEachNamespace(names, func(namespace string, names []string) error {
		i := &idling{Client: c, namespace: namespace, requests: map[string]*sleepRequest{}}
		i.asleep = func(name string) {
			mu.Lock()
			defer mu.Unlock()
			asleep(rules.Name{Namespace: namespace, Name: name})
		}
		err := i.idle(ctx, names)
		return errors.Join(append(i.failures, err)...)
	})
}

// An idling is the command idle in one namespace.
type idling struct {
	*Client
	namespace string
	asleep    func(name string)
	// requests has those that have yet to be answered, by the Service that has the annotation.
	requests map[string]*sleepRequest
	failures []error
}

// A sleepRequest is one for a whole group.
type sleepRequest struct {
	// version is the Service's with the request.
	version string
	// names has the group's Services that the person has named.
	names []string
	// forced is the Service's state while the controller carries the request out, or nil before.
	forced *annotation.State
}

// hasSlept also knows a sleep that a waiting client has ended before the Service could show it.
func (r *sleepRequest) hasSlept(now annotation.State) bool {
	return now.Asleep() || r.forced != nil && now.Savings.Wakes > r.forced.Savings.Wakes
}

func (i *idling) fail(name, format string, args ...any) {
	i.failures = append(i.failures, fmt.Errorf("Service %s/%s %s", i.namespace, name, fmt.Sprintf(format, args...)))
}

func (i *idling) idle(ctx context.Context, names []string) error {
	before, err := i.api.CoreV1().Services(i.namespace).List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return err
	}
	resolved, err := i.resolve(ctx, i.namespace)
	if err != nil {
		return err
	}
	i.request(ctx, resolved, names)
	if len(i.requests) > 0 && ctx.Err() == nil {
		if err = i.await(ctx, before.ResourceVersion); ctx.Err() != nil {
			err = nil
		}
	}
	// Otherwise they would sleep whenever a controller does come.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), withdrawTimeout)
	defer cancel()
	for _, name := range slices.Sorted(maps.Keys(i.requests)) {
		i.fail(name, "did not go to sleep in time; is wakeproxy controller running?")
		err = errors.Join(err, retry.RetryOnConflict(retry.DefaultRetry, func() error { return i.withdraw(ctx, name) }))
	}
	return err
}

// request asks once for each group. One in use is awake again a moment after it has slept.
func (i *idling) request(ctx context.Context, resolved *group.Namespace, names []string) {
	byGroup := map[*group.Group]*sleepRequest{}
	for _, name := range names {
		switch s := resolved.Service(name); {
		case s == nil && name == annotation.UnitName:
			i.failures = append(i.failures, fmt.Errorf("namespace %s has no Service, which idle needs; it sleeps by itself outside its windows", i.namespace))
		case s == nil:
			i.failures = append(i.failures, fmt.Errorf("there is no Service %s/%s; give a Service's name, and not a workload's", i.namespace, name))
		case s.State.Asleep():
			i.asleep(name)
		case s.Group == nil || !s.Group.IsMember(s):
			if s.Headless {
				i.fail(name, "cannot sleep: it has no cluster IP, so no connection could wake it")
			} else {
				i.fail(name, "cannot sleep: it has not opted in; run kubectl -n %s annotate service %s %s=30m", i.namespace, name, annotation.IdleAfter)
			}
		case s.Stopped == nil && isAtZero(s) && slices.ContainsFunc(s.Group.Members, func(m *group.Service) bool { return m.Stopped != nil || !isAtZero(m) }):
			// Its owner has scaled it to zero, and it stays so through its group's sleep.
		case byGroup[s.Group] != nil:
			byGroup[s.Group].names = append(byGroup[s.Group].names, name)
		default:
			version, err := i.api.Annotate(ctx, i.namespace, name, "", map[string]string{annotation.PhaseKey: string(annotation.Requested)})
			if err != nil && ctx.Err() == nil { // one that was cut short may have been made, and must be withdrawn
				i.fail(name, "cannot sleep: %v", err)
				continue
			}
			i.requests[name] = &sleepRequest{version: version, names: []string{name}}
			byGroup[s.Group] = i.requests[name]
		}
	}
}

// await sees every version of the Services after one, as a sleep may last only a moment.
func (i *idling) await(ctx context.Context, version string) error {
	versions := &cache.ListWatch{WatchFuncWithContext: i.api.CoreV1().Services(i.namespace).Watch}
	_, err := watchtools.Until(ctx, version, versions, func(e watch.Event) (bool, error) {
		service, ok := e.Object.(*corev1.Service)
		if !ok {
			return false, fmt.Errorf("could not follow the Services in %s: %w", i.namespace, apierrors.FromObject(e.Object))
		}
		request := i.requests[service.Name]
		if request == nil || workload.IsNewer(request.version, service.ResourceVersion) {
			return false, nil
		}
		switch state := annotation.Parse(service.Annotations).State; {
		case e.Type == watch.Deleted:
			i.fail(service.Name, "was deleted")
		case request.hasSlept(state):
			for _, name := range request.names {
				i.asleep(name)
			}
		case state.Phase == annotation.Forced:
			request.forced = &state
			return false, nil
		case state.Phase == annotation.Requested:
			return false, nil
		default:
			i.fail(service.Name, "cannot sleep: %s", i.refusalOf(ctx, service.Name))
		}
		delete(i.requests, service.Name)
		return len(i.requests) == 0, nil
	})
	return err
}

// refusalOf reads the controller's answer, which is in the record before the request has gone.
func (i *idling) refusalOf(ctx context.Context, service string) string {
	records, _ := i.api.ListRecords(ctx, i.namespace) // the Events say the same
	for _, r := range records {
		if slices.ContainsFunc(r.Status.Services, func(s record.Service) bool { return s.Name == service }) && r.Status.LastRefusal.Message != "" {
			return record.Line(r.Status.LastRefusal.Message)
		}
	}
	return "the controller refused; see the Service's Events"
}

// withdraw takes a request back, unless a controller has taken it up. With no phase, what the request has interrupted
// would never be finished.
func (i *idling) withdraw(ctx context.Context, name string) error {
	service, err := i.api.CoreV1().Services(i.namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	state, phase := annotation.Parse(service.Annotations).State, annotation.NoPhase
	if state.Idled() {
		phase = annotation.Waking
	}
	if state.Phase == annotation.Requested {
		_, err = i.api.Annotate(ctx, i.namespace, name, service.ResourceVersion, map[string]string{annotation.PhaseKey: string(phase)})
	}
	return err
}
