package process

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"k8s.io/klog/v2"
)

// Go lets a heap double between two collections, and every node would pay for that room. A large heap gets only
// leastGrowth percent. A small one gets leastRoom bytes, up to Go's default, or it would be collected all the time.
const (
	leastGrowth = 25
	leastRoom   = 6 << 20
)

func growthOf(liveHeap uint64) (percent int) {
	return int(min(100, max(leastGrowth, 100*leastRoom/max(1, liveHeap))))
}

// KeepHeapSmall has the garbage collector run sooner than Go would, unless the variable GOGC is set.
func KeepHeapSmall() {
	if os.Getenv("GOGC") == "" {
		adjustGrowth(100)
	}
}

// adjustGrowth calls itself again after the next collection, which is what finds its new object unreachable.
func adjustGrowth(was int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	percent := growthOf(live[0].Value.Uint64())
	if percent != was {
		debug.SetGCPercent(percent)
	}
	runtime.AddCleanup(new(*int), adjustGrowth, percent)
}

// FollowMemoryLimit has the garbage collector work harder near the container's limit, unless the variable GOMEMLIMIT is set.
func FollowMemoryLimit() {
	if _, err := memlimit.Set(); err != nil {
		klog.V(2).InfoS("Could not read the container's memory limit", "err", err)
	}
}
