package controller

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

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/rules"
)

// withdrawTimeout is for taking a request back, after the command's own time has run out.
const withdrawTimeout = 10 * time.Second

// Idle has the controller put Services to sleep, used or not, and waits for that until ctx ends. It calls
// asleep, one at a time, for each that is. One that cannot sleep does not keep the others from it.
func (c *Client) Idle(ctx context.Context, names []rules.Name, asleep func(rules.Name)) error {
	var mu sync.Mutex
	return inEachNamespace(names, func(namespace string, names []string) error {
		i := &idling{Client: c, namespace: namespace, requested: map[string]report.ServiceVersion{}}
		i.asleep = func(name string) {
			mu.Lock()
			defer mu.Unlock()
			asleep(rules.Name{Namespace: namespace, Name: name})
		}
		return i.idle(ctx, names)
	})
}

// An idling is the command idle in one namespace.
type idling struct {
	*Client
	namespace string
	asleep    func(name string)
	// requested has the Services that are waited for, each with a version that has the request.
	requested map[string]report.ServiceVersion
	failures  []error
}

func (i *idling) idle(ctx context.Context, names []string) error {
	before, err := i.api.CoreV1().Services(i.namespace).List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return err
	}
	i.failures = append(i.failures, i.request(ctx, names))
	if len(i.requested) > 0 && ctx.Err() == nil {
		if err := i.await(ctx, before.ResourceVersion); ctx.Err() == nil {
			i.failures = append(i.failures, err)
		}
	}
	if len(i.requested) == 0 {
		return errors.Join(i.failures...)
	}
	late := slices.Sorted(maps.Keys(i.requested))
	for _, name := range late {
		i.fail("Service %s/%s did not go to sleep in time; is wakeproxy controller running?", name)
	}
	// Otherwise they would sleep whenever a controller does come.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), withdrawTimeout)
	defer cancel()
	return errors.Join(append(i.failures, i.run(ctx, i.namespace, &order{command: lifecycle.WithdrawSleep, names: late}, finished))...)
}

func (i *idling) fail(format, name string) {
	i.failures = append(i.failures, fmt.Errorf(format, i.namespace, name))
}

// request asks once for each Service. One in use is awake again a moment after it has slept.
func (i *idling) request(ctx context.Context, names []string) error {
	o := order{command: lifecycle.RequestSleep, names: slices.Clone(names)}
	return i.run(ctx, i.namespace, &o, func(r round) bool {
		settle := func(name string) { o.names = slices.DeleteFunc(o.names, func(n string) bool { return n == name }) }
		for _, s := range r.Services {
			switch {
			case !slices.Contains(o.names, s.Name):
			case s.State == lifecycle.Asleep:
				i.asleep(s.Name)
				settle(s.Name)
			case s.Requested:
				i.requested[s.Name] = report.ServiceVersionOf(s.Version)
				settle(s.Name)
			}
		}
		for _, result := range r.results {
			if result.Err == nil {
				i.requested[result.Action.Member().Name] = report.ServiceVersionOf(result.Version)
				settle(result.Action.Member().Name)
			}
		}
		return len(o.names) == 0 || finished(r)
	})
}

// await sees every version of the Services after one, as a sleep may last only a moment.
func (i *idling) await(ctx context.Context, version string) error {
	versions := &cache.ListWatch{WatchFuncWithContext: i.api.CoreV1().Services(i.namespace).Watch}
	_, err := watchtools.Until(ctx, version, versions, func(e watch.Event) (bool, error) {
		service, ok := e.Object.(*corev1.Service)
		if !ok {
			return false, fmt.Errorf("could not follow the Services in %s: %w", i.namespace, apierrors.FromObject(e.Object))
		}
		since, awaited := i.requested[service.Name]
		if !awaited || report.ServiceVersionOf(service.ResourceVersion) < since {
			return false, nil
		}
		switch state := annotation.Parse(service.Annotations).State; {
		case e.Type == watch.Deleted:
			i.fail("Service %s/%s was deleted", service.Name)
		case state.Asleep():
			i.asleep(service.Name)
		case state.Phase == annotation.Requested || state.Phase == annotation.Forced:
			return false, nil
		default:
			i.fail("the controller refused; see the Events of Service %s/%s", service.Name)
		}
		delete(i.requested, service.Name)
		return len(i.requested) == 0, nil
	})
	return err
}
