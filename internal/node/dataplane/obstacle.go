package dataplane

import (
	"sync/atomic"

	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
)

// An Obstacle is one thing that can keep the node from holding connections. The zero value has no cause.
// Any goroutine may call its methods.
type Obstacle struct{ cause atomic.Pointer[string] }

// Cause returns the last one that was set.
func (o *Obstacle) Cause() string { return ptr.Deref(o.cause.Load(), "") }

// Set takes "" once the obstacle has gone. It logs each change.
func (o *Obstacle) Set(cause string) {
	switch was := ptr.Deref(o.cause.Swap(&cause), ""); cause {
	case was:
	case "":
		klog.InfoS("An obstacle to holding connections has gone", "was", was)
	default:
		klog.InfoS("Warning: nothing will sleep while this node cannot hold connections", "cause", cause)
	}
}
