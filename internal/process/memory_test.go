package process

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"
)

func TestTheRoomForGarbageFollowsTheHeap(t *testing.T) {
	t.Setenv("GOGC", "")
	KeepHeapSmall()
	awaitGrowth := func(want uint64) {
		t.Helper()
		percent := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		for end := time.Now().Add(time.Minute); time.Now().Before(end); time.Sleep(time.Millisecond) {
			runtime.GC()
			if metrics.Read(percent); percent[0].Value.Uint64() == want {
				return
			}
		}
		t.Fatalf("the heap may grow by %d%%; want %d%%", percent[0].Value.Uint64(), want)
	}
	large := make([]byte, 100<<20)
	awaitGrowth(leastGrowth)
	runtime.KeepAlive(large)
	awaitGrowth(100)
}
