package lab

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// Informer returns one for a resource in all namespaces. client-go's generated informers do the same, but add a
// minute to a cold build and its lint.
func Informer(client rest.Interface, resource string, example runtime.Object) cache.SharedInformer {
	return cache.NewSharedInformer(cache.NewListWatchFromClient(client, resource, metav1.NamespaceAll, fields.Everything()), example, 0)
}
