package client

import (
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

func TestWhichStatesShowThatARequestedSleepHasHappened(t *testing.T) {
	state := func(phase annotation.Phase, wakes int64) annotation.State {
		return annotation.State{IdledAt: time.Now(), Phase: phase, Savings: annotation.Savings{Wakes: wakes}}
	}
	forced := new(state(annotation.Forced, 3))
	for name, c := range map[string]struct {
		forced *annotation.State
		now    annotation.State
		want   bool
	}{
		"asleep":                         {forced, state(annotation.NoPhase, 3), true},
		"waking from it":                 {forced, state(annotation.Waking, 4), true},
		"called off":                     {forced, state(annotation.Waking, 3), false},
		"refused during an earlier wake": {nil, state(annotation.Waking, 4), false},
	} {
		if got := (&sleepRequest{forced: c.forced}).hasSlept(c.now); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
