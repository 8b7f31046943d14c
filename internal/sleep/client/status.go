package client

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A watch of the status rests for watchRest times as long as it took to describe the groups.
const watchRest = 10

var (
	serviceMetadata   = cluster.Metadata(cluster.Services.Resource)
	namespaceMetadata = cluster.Metadata(cluster.Namespaces(nil).Resource)
)

// A Query says which groups to show.
type Query struct {
	// Namespace is "" for all. It does not count if there are Names.
	Namespace string
	// Names are those of Services or of records. annotation.UnitName stands for all in its namespace.
	Names []rules.Name
	// Selector, unless it is nil, goes by a Service's labels and, under them, its Namespace's.
	Selector labels.Selector
}

func (q Query) namespaces() (namespaces []string) {
	if len(q.Names) == 0 {
		return []string{q.Namespace}
	}
	for _, name := range q.Names {
		namespaces = append(namespaces, name.Namespace)
	}
	slices.Sort(namespaces)
	return slices.Compact(namespaces)
}

// IsNamed reports whether a name of a Query stands for the group.
func (g *Group) IsNamed(name rules.Name) bool {
	isService := func(s Status) bool { return s.Name == name }
	return name.Namespace == g.Namespace && (name.Name == annotation.UnitName || name.Name == g.Group || slices.ContainsFunc(g.Services, isService))
}

// A snapshot has all that a status is made of. It is safe for concurrent adding.
type snapshot struct {
	mu              sync.Mutex
	records         []*record.SleepGroup
	services        map[rules.Name]metav1.Object
	namespaceLabels map[string]labels.Set
}

func newSnapshot() *snapshot {
	return &snapshot{services: map[rules.Name]metav1.Object{}, namespaceLabels: map[string]labels.Set{}}
}

// add takes a record, or the metadata of a Service or a Namespace.
func (s *snapshot) add(o metav1.Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r, ok := o.(*record.SleepGroup); ok {
		s.records = append(s.records, r)
	} else if o.GetNamespace() == "" {
		s.namespaceLabels[o.GetName()] = o.GetLabels()
	} else {
		s.services[rules.Name{Namespace: o.GetNamespace(), Name: o.GetName()}] = o
	}
}

// groups returns those that a query asks for, in order.
func (s *snapshot) groups(q Query) (groups []*Group) {
	recorded := map[rules.Name]bool{}
	for _, r := range s.records {
		g := groupOf(r)
		for _, service := range g.Services {
			recorded[service.Name] = true
		}
		groups = append(groups, g)
	}
	for name, service := range s.services {
		if !recorded[name] && annotation.Any(service.GetAnnotations()) {
			groups = append(groups, unrecordedGroupOf(service))
		}
	}
	isSelected := func(row Status) bool {
		set := s.namespaceLabels[row.Namespace]
		if service := s.services[row.Name]; service != nil {
			set = labels.Merge(set, service.GetLabels())
		}
		return q.Selector.Matches(set)
	}
	groups = slices.DeleteFunc(groups, func(g *Group) bool {
		return len(q.Names) > 0 && !slices.ContainsFunc(q.Names, g.IsNamed) || q.Selector != nil && !slices.ContainsFunc(g.Rows(), isSelected)
	})
	slices.SortFunc(groups, func(a, b *Group) int { return cmp.Or(a.Compare(b.Name), cmp.Compare(a.Group, b.Group)) })
	return groups
}

// Status reads the records. It decides nothing, and so agrees with the controller.
func (c *Client) Status(ctx context.Context, q Query) ([]*Group, error) {
	s := newSnapshot()
	var reads errgroup.Group
	for _, namespace := range q.namespaces() {
		reads.Go(func() error {
			records, err := c.api.ListRecords(ctx, namespace)
			for _, r := range records {
				s.add(r)
			}
			return err
		})
		reads.Go(func() error {
			_, err := c.api.List(ctx, serviceMetadata, namespace, s.add)
			return err
		})
		if q.Selector != nil {
			reads.Go(func() error { return c.readNamespaces(ctx, namespace, s.add) })
		}
	}
	if err := reads.Wait(); err != nil {
		return nil, err
	}
	groups := s.groups(q)
	(&directory{Client: c}).nameClients(ctx, groups)
	return groups, nil
}

// readNamespaces reads one or, for "", all. A tenant may get their own, and not list it.
func (c *Client) readNamespaces(ctx context.Context, name string, add func(metav1.Object)) error {
	if name == metav1.NamespaceAll {
		_, err := c.api.List(ctx, namespaceMetadata, metav1.NamespaceAll, add)
		return err
	}
	namespace, err := c.api.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
	if err == nil {
		add(namespace)
	}
	return err
}

// WatchStatus calls show with what Status would return, at once and after each change, until ctx ends or show fails.
func (c *Client) WatchStatus(ctx context.Context, q Query, show func([]*Group) error) error {
	watching, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	informers := &cluster.Informers{API: c.api, Failed: func(err error) {
		if apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) { // any other failure may pass
			fail(err)
		}
	}}
	changed := make(chan struct{}, 1)
	var caches []cache.Indexer
	follow := func(source cluster.Source, namespace string) {
		caches = append(caches, informers.Follow(watching, source, namespace, nil, func(metav1.Object, cluster.Change) {
			select {
			case changed <- struct{}{}:
			default:
			}
		}))
	}
	// This also fails at once where there is no cluster, and an informer would go on trying.
	if _, err := c.Status(ctx, q); err != nil {
		return err
	}
	var namespaces []metav1.Object
	for _, namespace := range q.namespaces() {
		follow(cluster.Records, namespace)
		follow(serviceMetadata, namespace)
		if q.Selector != nil && namespace == metav1.NamespaceAll {
			follow(namespaceMetadata, namespace)
		} else if q.Selector != nil {
			if err := c.readNamespaces(ctx, namespace, func(o metav1.Object) { namespaces = append(namespaces, o) }); err != nil {
				return err
			}
		}
	}
	clients := &directory{Client: c}
	for listed := informers.Wait(watching, ""); listed && watching.Err() == nil; {
		began, s := time.Now(), newSnapshot()
		for _, o := range namespaces {
			s.add(o)
		}
		for _, objects := range caches {
			for _, o := range objects.List() {
				s.add(o.(metav1.Object))
			}
		}
		groups := s.groups(q)
		rest := watchRest * time.Since(began)
		clients.nameClients(watching, groups)
		if err := show(groups); err != nil {
			return err
		}
		pause.For(watching, rest)
		select {
		case <-changed:
		case <-watching.Done():
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	return cmp.Or(informers.Err, context.Cause(watching))
}
