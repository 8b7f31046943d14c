package cluster

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"math"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/metrics"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

type apiObject[A any] interface {
	*A
	runtime.Object
	metav1.Object
	Unmarshal([]byte) error
}

// A kind is an informer for API objects of type A, whose planning form is P. It is client-go's
// reflector with a store that passes objects on and keeps only their versions: a shared informer
// would add a second copy of each, a queue and a goroutine to the path of every change.
type kind[A any, PA apiObject[A], P any] struct {
	client   rest.Interface
	resource string
	selector metav1.ListOptions
	// optional kinds count as empty where the server lacks them or the role leaves them out.
	optional bool
	// unread has the fields that convert has no use for.
	unread  pruning
	convert func(PA) *P
	in      func(*plan.Update) *map[rules.Name]*P
	refused *prometheus.GaugeVec

	send     func(plan.Update)
	listed   func()
	versions map[rules.Name]version
}

// A version is a hash of a resourceVersion, which takes less memory and is enough to tell whether it is another one.
type version uint64

var versionSeed = maphash.MakeSeed()

// An item is a listed object, already converted.
type item[P any] struct {
	name    rules.Name
	version version
	value   *P
}

func (i *item[P]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (i *item[P]) DeepCopyObject() runtime.Object   { return i } // it is never changed

func (k *kind[A, PA, P]) itemOf(object PA) *item[P] {
	name := rules.Name{Namespace: object.GetNamespace(), Name: object.GetName()}
	return &item[P]{name, version(maphash.String(versionSeed, object.GetResourceVersion())), k.convert(object)}
}

func (k *kind[A, PA, P]) request(options metav1.ListOptions) *rest.Request {
	options.LabelSelector = k.selector.LabelSelector
	options.FieldSelector = k.selector.FieldSelector
	return k.client.Get().Resource(k.resource).VersionedParams(&options, scheme.ParameterCodec).
		SetHeader("Accept", runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON)
}

func (k *kind[A, PA, P]) list(ctx context.Context, options metav1.ListOptions) (*metav1.List, error) {
	options.Limit = 0 // pages would spare no memory here, and the server's cache serves whole lists best
	request := k.request(options)
	start := time.Now()
	// client-go measures no request whose reply is streamed.
	defer func() { metrics.RequestLatency.Observe(ctx, http.MethodGet, *request.URL(), time.Since(start)) }()
	ctx, watchdog, stop := startWatchdog(ctx)
	defer stop()
	body, err := request.Stream(ctx)
	k.noteAnswer("list", err)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	defer body.Close()
	watchdog.body = body
	list := &metav1.List{}
	err = decodeList[A, PA](watchdog, k.unread, &list.ListMeta, func(object *A) {
		list.Items = append(list.Items, runtime.RawExtension{Object: k.itemOf(object)})
	})
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return list, nil
}

// noteAnswer keeps the metric of refusals. Any other failure says nothing about the agent's rights.
func (k *kind[A, PA, P]) noteAnswer(verb string, err error) {
	switch {
	case err == nil || k.absent(err):
		k.refused.WithLabelValues(k.resource, verb).Set(0)
	case apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err):
		k.refused.WithLabelValues(k.resource, verb).Set(1)
	}
}

func (k *kind[A, PA, P]) absent(err error) bool {
	return k.optional && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err))
}

func (k *kind[A, PA, P]) once(ctx context.Context, into plan.Update) error {
	list, err := k.list(ctx, metav1.ListOptions{})
	if k.absent(err) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("listing %s: %w", k.resource, err)
	}
	for _, raw := range list.Items {
		i := raw.Object.(*item[P])
		(*k.in(&into))[i.name] = i.value
	}
	return nil
}

// absentRetry is how often an optional kind is asked for again, as after the server's upgrade.
const absentRetry = 5 * time.Minute

// listWhenPresent lists, and waits for an optional kind that is absent.
func (k *kind[A, PA, P]) listWhenPresent(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	for {
		list, err := k.list(ctx, options)
		if !k.absent(err) {
			return list, err
		}
		klog.V(1).InfoS("Going on without an optional resource", "resource", k.resource, "err", err)
		k.listed()
		if !pause.For(ctx, absentRetry) {
			return nil, ctx.Err()
		}
	}
}

// plainList has the reflector list and then watch, which is faster than a streaming list.
type plainList struct{ *cache.ListWatch }

func (plainList) IsWatchListSemanticsUnSupported() bool { return true }

func (k *kind[A, PA, P]) follow(ctx context.Context, send func(plan.Update), listed func()) {
	k.send = send
	k.listed = listed
	source := plainList{&cache.ListWatch{
		ListWithContextFunc: k.listWhenPresent,
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.Watch = true
			events, err := k.request(options).Watch(ctx)
			k.noteAnswer("watch", err)
			return events, err
		},
	}}
	cache.NewReflectorWithOptions(source, PA(new(A)), k, cache.ReflectorOptions{
		Name: k.resource,
		// The default waits up to a minute, with stale rules, after an outage has ended.
		Backoff: &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 8 * time.Second, Steps: math.MaxInt32},
	}).RunWithContext(ctx)
}

// Add implements cache.ReflectorStore, as do the methods that follow.
func (k *kind[A, PA, P]) Add(object any) error {
	i := k.itemOf(object.(PA))
	k.versions[i.name] = i.version
	k.sendOne(i.name, i.value)
	return nil
}

func (k *kind[A, PA, P]) Update(object any) error { return k.Add(object) }

func (k *kind[A, PA, P]) Delete(object any) error {
	name := k.itemOf(object.(PA)).name
	delete(k.versions, name)
	k.sendOne(name, nil)
	return nil
}

func (k *kind[A, PA, P]) sendOne(name rules.Name, value *P) {
	var u plan.Update
	*k.in(&u) = map[rules.Name]*P{name: value}
	k.send(u)
}

func (k *kind[A, PA, P]) Replace(items []any, _ string) error {
	var u plan.Update
	changed := make(map[rules.Name]*P, max(0, len(items)-len(k.versions)))
	*k.in(&u) = changed
	versions := make(map[rules.Name]version, len(items))
	for _, listed := range items {
		i := listed.(*item[P])
		versions[i.name] = i.version
		if k.versions[i.name] != i.version {
			changed[i.name] = i.value
		}
	}
	for name := range k.versions {
		if _, ok := versions[name]; !ok {
			changed[name] = nil
		}
	}
	k.versions = versions
	k.send(u)
	k.listed()
	return nil
}

func (k *kind[A, PA, P]) Resync() error { return nil }
