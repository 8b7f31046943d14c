package process

import (
	"os"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"k8s.io/klog/v2"
)

// agentHeapGrowth is how far the agent's heap may grow between two collections, in percent. Go's default is 100.
// Every node pays for that room, and the agent makes little garbage once it has started.
const agentHeapGrowth = 40

// KeepHeapSmall has the garbage collector run sooner than Go would, unless the variable GOGC is set.
func KeepHeapSmall() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(agentHeapGrowth)
	}
}

// FollowMemoryLimit has the garbage collector work harder near the container's limit, unless the variable GOMEMLIMIT is set.
func FollowMemoryLimit() {
	if _, err := memlimit.Set(); err != nil {
		klog.V(2).InfoS("Could not read the container's memory limit", "err", err)
	}
}
