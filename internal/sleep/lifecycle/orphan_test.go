package lifecycle

import (
	"testing"
	"time"
)

func TestAServiceThatLosesItsState(t *testing.T) {
	const window = "awake=Mon 08:00-19:00 UTC"
	replaceAsleep := func(b *bench, annotations ...string) *bench {
		b.asleep()
		b.has("web=0").addService("web", "web", annotations...)
		return b.after(0)
	}
	runOnBench(t, map[string]func(*bench){
		"with its own opt-in, it stays down until a call": func(b *bench) {
			replaceAsleep(b, "unidle=true").after(time.Hour).has("web=0")
			b.call("web").has("web=3")
		},
		"or until it is given a window": func(b *bench) {
			replaceAsleep(b, "idle-after=10m").has("web=0")
			b.annotate("web", window)
			b.after(0).has("web=3")
		},
		"with a window, it wakes": func(b *bench) {
			replaceAsleep(b, "idle-after=10m", window).has("web=3")
		},
		"with one that cannot be read, too": func(b *bench) {
			replaceAsleep(b, "idle-after=10m", "awake=weekdays").has("web=3")
		},
		"and with one on a headless sibling": func(b *bench) {
			b.addHeadless("peers", "web", window)
			replaceAsleep(b, "idle-after=10m").has("web=3")
		},
		"with only its Namespace's opt-in, it wakes": func(b *bench) {
			b.underDefaults()
			replaceAsleep(b).has("web=3")
		},
		"with none, it wakes": func(b *bench) {
			replaceAsleep(b).has("web=3")
		},
	})
}
