package controller

import (
	"context"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"
)

// pageSize is how many objects are in memory in the API's form, while a kind is listed.
const pageSize = 250

// A change is how an informer came to tell of an object.
type change int

const (
	listed change = iota
	written
	deleted
)

// A batch is some informers that are waited for together.
type batch struct {
	strip  func(metav1.Object) metav1.Object
	synced []cache.DoneChecker
	err    error
}

// A stripped is an object that has been made small already, as an item of a list.
type stripped struct{ metav1.Object }

func (s stripped) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (s stripped) DeepCopyObject() runtime.Object   { return s } // it is never changed

// listInPages strips each page as it comes. An informer would first gather them all, which for 5,000 Nodes
// takes more memory than all else. Only a list of the latest version is sure to come in pages.
func (b *batch) listInPages(list cache.ListWithContextFunc) cache.ListWithContextFunc {
	return func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
		all := &metav1.List{}
		pages := pager.ListPager{PageSize: pageSize, PageFn: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			page, err := list(ctx, options)
			if err == nil {
				all.ResourceVersion = page.(metav1.ListInterface).GetResourceVersion()
			}
			return page, err
		}}
		err := pages.EachListItemWithAlloc(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
			all.Items = append(all.Items, runtime.RawExtension{Object: stripped{b.strip(item.(metav1.Object))}})
			return nil
		})
		return all, err
	}
}

func (b *batch) transform(object any) (any, error) {
	if s, done := object.(stripped); done {
		return s.Object, nil
	}
	return b.strip(object.(metav1.Object)), nil
}

// follow starts an informer for the objects of a source, which are of the example's type.
func (b *batch) follow(ctx context.Context, source *cache.ListWatch, example runtime.Object, indexers cache.Indexers, changed func(metav1.Object, change)) cache.Indexer {
	paged := &cache.ListWatch{ListWithContextFunc: b.listInPages(source.ListWithContext), WatchFuncWithContext: source.WatchWithContext}
	informer := cache.NewSharedIndexInformer(paged, example, 0, indexers)
	registration, err := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
		AddFunc: func(object any, inFirstList bool) {
			how := written
			if inFirstList {
				how = listed
			}
			changed(object.(metav1.Object), how)
		},
		UpdateFunc: func(old, object any) {
			// A new list repeats every object, and must not make an old report or Event new.
			if old.(metav1.Object).GetResourceVersion() != object.(metav1.Object).GetResourceVersion() {
				changed(object.(metav1.Object), written)
			}
		},
		DeleteFunc: func(object any) {
			if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
				object = tombstone.Obj
			}
			if m, ok := object.(metav1.Object); ok {
				changed(m, deleted)
			}
		},
	})
	b.err = errors.Join(b.err, err, informer.SetTransform(b.transform))
	if b.err == nil {
		b.synced = append(b.synced, registration.HasSyncedChecker())
		go informer.RunWithContext(ctx)
	}
	return informer.GetIndexer()
}
