package cluster

import (
	"context"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
)

// A Change is how an informer came to tell of an object.
type Change int

// The changes.
const (
	Listed Change = iota
	Written
	Deleted
)

// Informers are some that are waited for together.
type Informers struct {
	API *API
	// Err is set if one could not be started.
	Err error
	// Failed, unless it is nil, is told in place of the log whenever a list or a watch fails.
	Failed func(error)
	synced []cache.DoneChecker
}

// A kept is an object that has been made small already, as an item of a list.
type kept struct{ metav1.Object }

func (k kept) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (k kept) DeepCopyObject() runtime.Object   { return k } // it is never changed

// Follow starts an informer for one namespace or, for "", all.
func (i *Informers) Follow(ctx context.Context, s Source, namespace string, indexers cache.Indexers, changed func(metav1.Object, Change)) cache.Indexer {
	source := i.API.listWatch(s, namespace)
	source.ListWithContextFunc = func(ctx context.Context, _ metav1.ListOptions) (_ runtime.Object, err error) {
		all := &metav1.List{}
		all.ResourceVersion, err = i.API.List(ctx, s, namespace, func(o metav1.Object) { all.Items = append(all.Items, runtime.RawExtension{Object: kept{o}}) })
		return all, err
	}
	informer := cache.NewSharedIndexInformer(source, s.Example, 0, indexers)
	registration, err := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
		AddFunc: func(object any, inFirstList bool) {
			how := Written
			if inFirstList {
				how = Listed
			}
			changed(object.(metav1.Object), how)
		},
		UpdateFunc: func(old, object any) {
			// A new list repeats every object, and must not make an old report or Event new.
			if old.(metav1.Object).GetResourceVersion() != object.(metav1.Object).GetResourceVersion() {
				changed(object.(metav1.Object), Written)
			}
		},
		DeleteFunc: func(object any) {
			if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
				object = tombstone.Obj
			}
			if m, ok := object.(metav1.Object); ok {
				changed(m, Deleted)
			}
		},
	})
	i.Err = errors.Join(i.Err, err, informer.SetTransform(func(object any) (any, error) {
		switch object := object.(type) {
		case kept:
			return object.Object, nil
		case runtime.Object:
			return s.Keep(object), nil
		}
		return object, nil
	}))
	if i.Failed != nil {
		i.Err = errors.Join(i.Err, informer.SetWatchErrorHandler(func(_ *cache.Reflector, err error) { i.Failed(err) }))
	}
	if i.Err == nil {
		i.synced = append(i.synced, registration.HasSyncedChecker())
		go informer.RunWithContext(ctx)
	}
	return informer.GetIndexer()
}

// Wait reports whether all have listed their objects before ctx ended. Unless it is "", what names them in the log.
func (i *Informers) Wait(ctx context.Context, what string) bool {
	return i.Err == nil && cache.WaitFor(ctx, what, i.synced...)
}
