// Package cluster reads the objects that sleep goes by from the API server, and sends the lifecycle's requests. The
// controller and the command line share it. It must not decide anything.
package cluster

import (
	"context"
	"path"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	cached "k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
)

// An API is one connection to a cluster, with a rate limit of its own.
type API struct {
	kubernetes.Interface
	dynamic  dynamic.Interface
	metadata metadata.Interface
	mapper   meta.ResettableRESTMapper
}

// Connect sends no request.
func Connect(config *rest.Config) (*API, error) {
	// An admission webhook's warnings are for the owner of an object, and would come with each write to it.
	config = rest.CopyConfig(config)
	config.WarningHandlerWithContext = rest.NoWarnings{}
	typed, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	partial, err := metadata.NewForConfig(config)
	return &API{typed, client, partial, restmapper.NewDeferredDiscoveryRESTMapper(cached.NewMemCacheClient(typed.Discovery()))}, err
}

// Get reads an object of a kind that has no typed client, and belongs to no namespace.
func (a *API) Get(ctx context.Context, resource schema.GroupVersionResource, name string) (*unstructured.Unstructured, error) {
	return a.dynamic.Resource(resource).Get(ctx, name, metav1.GetOptions{})
}

// request is for any resource: each typed client can decode every built-in kind.
func (a *API) request(verb string, resource schema.GroupVersionResource, namespace string) *rest.Request {
	prefix := path.Join("/apis", resource.Group, resource.Version)
	if resource.Group == "" {
		prefix = path.Join("/api", resource.Version)
	}
	return a.CoreV1().RESTClient().Verb(verb).AbsPath(prefix).NamespaceIfScoped(namespace, namespace != "").Resource(resource.Resource)
}
