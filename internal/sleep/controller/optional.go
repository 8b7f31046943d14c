package controller

import (
	"context"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// optionalPollPeriod is the least time between two lists of a kind that cannot be had. An informer backs off further.
const optionalPollPeriod = 5 * time.Second

func unavailable(err error) bool { return apierrors.IsNotFound(err) || apierrors.IsForbidden(err) }

// An optional is a source that has no objects until its kind is installed, and the role has it. No wake may wait
// for such a kind.
type optional struct {
	*cache.ListWatch
	listed atomic.Bool
}

func newOptional(source *cache.ListWatch) *optional {
	o := &optional{}
	o.ListWatch = &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			list, err := source.ListWithContext(ctx, options)
			switch {
			case err == nil:
				o.listed.Store(true)
			case apierrors.IsNotFound(err):
				return &metav1.List{}, nil
			case apierrors.IsForbidden(err) && !o.listed.Load(): // what has been listed is better than nothing
				klog.ErrorS(err, "Going on without these objects; apply this release's role")
				return &metav1.List{}, nil
			}
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			changes, err := source.WatchWithContext(ctx, options)
			// A watch that stands for a list has to fail, so that the informer lists.
			if !unavailable(err) || options.SendInitialEvents != nil {
				return changes, err
			}
			// An error would be logged each time. An expired watch only has the informer list again.
			nothing := watch.NewRaceFreeFake()
			time.AfterFunc(optionalPollPeriod, func() { nothing.Error(&apierrors.NewResourceExpired(err.Error()).ErrStatus) })
			return nothing, nil
		},
	}
	return o
}
