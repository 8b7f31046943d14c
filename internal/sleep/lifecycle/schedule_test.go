package lifecycle

import (
	"testing"
	"time"
)

// runTo takes a time in UTC.
func (b *bench) runTo(month time.Month, day, hour, minute int) *bench {
	return b.after(time.Date(2026, month, day, hour, minute, 0, 0, time.UTC).Sub(b.now))
}

func TestSchedules(t *testing.T) {
	// opensAndCloses takes hours in UTC, on a Sunday at the start of which web sleeps.
	opensAndCloses := func(month time.Month, day, opens, closes int) func(*bench) {
		return func(b *bench) {
			b.now = time.Date(2026, month, day-1, 12, 0, 0, 0, time.UTC)
			b.annotate("web", "awake=Sat 22:00-06:00 Europe/Berlin")
			b.asleep()
			b.runTo(month, day-1, opens-1, 59).has("web=0")
			b.after(time.Minute).has("web=3").podsFollow()
			b.runTo(month, day, closes-1, 59).has("web=3")
			b.after(time.Minute).has("web=0")
		}
	}
	runOnBench(t, map[string]func(*bench){
		"it is woken as a window opens, and stays up through it": func(b *bench) {
			b.annotate("web", "awake=Mon-Fri 08:00-19:00 Europe/Berlin") // the bench starts on a Thursday
			b.asleep()
			b.runTo(1, 1, 7, 0).did(wakes, "waking")
			b.podsFollow().runTo(1, 1, 17, 59).did(isWoken, "awake: its window is open until Thu 19:00 CET, by the annotation wakeproxy.io/awake")
			b.idle().after(0).has("web=3")
			b.after(time.Minute).podsFollow().has("web=0")
			b.call("web").podsFollow().has("web=3").after(10 * time.Minute).has("web=0")
		},
		"the night in which daylight saving time begins": opensAndCloses(time.March, 29, 21, 4),
		"the night in which it ends":                     opensAndCloses(time.October, 25, 20, 5),
		"a Namespace's window wakes its unit": func(b *bench) {
			b.asUnit().annotateNamespace("awake=Thu 08:00-09:00 UTC")
			b.asleep()
			b.has(unitAsleep).runTo(1, 1, 8, 0).has(unitUp)
			if got := b.recordOfWeb().Status.Window.Closes.Hour(); got != 9 {
				b.t.Errorf("it closes at %d", got)
			}
		},
		"a weekly window alone keeps office hours": func(b *bench) {
			b.annotate("web", "idle-after=", "awake=Thu 08:00-19:00 UTC")
			b.asleep()
			b.has("web=0").call("web").podsFollow().after(9 * time.Minute).has("web=3").after(time.Minute).podsFollow().has("web=0")
			b.runTo(1, 1, 8, 0).podsFollow().runTo(1, 1, 18, 59).has("web=3").after(time.Minute).has("web=0")
		},
		"so it does on a Namespace": func(b *bench) {
			b.annotate("web", "idle-after=")
			b.annotateNamespace("awake=Thu 08:00-19:00 UTC")
			b.asleep()
			b.has("web=0").runTo(1, 1, 8, 0).has("web=3")
		},
		"beside unidle it leaves the scaling down to others": func(b *bench) {
			b.annotate("web", "idle-after=", "unidle=true", "awake=Thu 08:00-19:00 UTC")
			b.after(time.Hour).has("web=3").says("awake: it has no idle-after")
		},
		"a Service with only a window still follows another of its workload": func(b *bench) {
			b.annotate("web", "idle-after=2h")
			b.addService("admin", "web", "awake=Thu 08:00-19:00 UTC")
			b.used["admin"] = true
			b.after(time.Minute).used["admin"] = false
			b.after(time.Hour).has("web=3").inherits("admin", `{"hold":"relay","idle-after":"2h"}`)
			b.after(time.Hour).has("web=0")
		},
		"a window that comes once opts nothing in": func(b *bench) {
			b.annotate("web", "idle-after=", "hold=", "awake=2026-03-01T08:00:00Z/2026-03-02T18:00:00Z")
			b.after(time.Hour).warns("the annotation wakeproxy.io/awake has no effect, because the Service has not opted in").has("web=3")
		},
		"a bad one wakes it": func(b *bench) {
			b.asleep()
			b.annotate("web", "awake=weekdays")
			b.after(0).did(wakes, "waking")
		},
		"a bad one never causes a sleep": func(b *bench) {
			b.annotate("web", "awake=Mon-Fri 08:00-19:00")
			b.after(time.Hour).did("SleepRefused", `awake: annotation wakeproxy.io/awake has the value "Mon-Fri 08:00-19:00": "Mon-Fri 08:00-19:00" has no time zone; want windows such as Mon-Fri`)
		},
	})
}
