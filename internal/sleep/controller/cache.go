package controller

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// serviceIndex finds the attachments of the Service namespace/name.
const serviceIndex = "service"

func servicesOf(object any) (keys []string, _ error) {
	attachment := object.(group.Attachment)
	for _, name := range attachment.Services() {
		keys = append(keys, attachment.GetNamespace()+"/"+name)
	}
	return keys, nil
}

type caches struct {
	namespaces, policies, ingressClasses cache.Indexer
	// indexed has the kinds that a group.Index holds.
	indexed map[schema.GroupKind]cache.Indexer
	// attachments has the kinds that a decision looks up by its Services.
	attachments []cache.Indexer
}

func each(index cache.Indexer, name, value string, do func(metav1.Object)) {
	objects, _ := index.ByIndex(name, value) // the index exists
	for _, o := range objects {
		do(o.(metav1.Object))
	}
}

// get returns nil for an object that has gone.
func (c caches) get(k key) metav1.Object {
	index, name := c.indexed[k.Kind], k.namespace+"/"+k.Name
	if k.Ref == group.UnitRef {
		index, name = c.namespaces, k.namespace
	}
	object, _, _ := index.GetByKey(name) // it cannot fail
	found, _ := object.(metav1.Object)
	return found
}

// refs returns all that a namespace's index holds. The Services follow their workloads, and the Namespace follows them.
func (c caches) refs(namespace string) []workload.Ref {
	var others, services []workload.Ref
	for kind, index := range c.indexed {
		into := &others
		if kind == group.ServiceKind {
			into = &services
		}
		each(index, cache.NamespaceIndex, namespace, func(o metav1.Object) { *into = append(*into, workload.Ref{Kind: kind, Name: o.GetName()}) })
	}
	return append(slices.Concat(others, services), group.UnitRef)
}

// objects returns the component of a name, with all that a decision reads beside the index.
func (c *Controller) objects(n *namespaceState, first workload.Ref) (refs []workload.Ref, o group.Objects) {
	refs, o = n.decisions.index.Component(first)
	for _, r := range refs {
		if r.Kind == group.ServiceKind {
			for _, index := range c.cache.attachments {
				each(index, serviceIndex, n.name+"/"+r.Name, o.Add)
			}
		}
	}
	o.Pods, o.PodsListed = c.pods.of(n.name, refs)
	each(c.cache.policies, cache.NamespaceIndex, n.name, o.Add)
	each(c.cache.ingressClasses, cache.NamespaceIndex, metav1.NamespaceNone, o.Add)
	c.policies.addTo(&o, n.name)
	return refs, o
}
