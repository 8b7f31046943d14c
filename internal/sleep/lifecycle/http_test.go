package lifecycle

import (
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

func (b *bench) wakeFailed(want bool) *bench {
	b.t.Helper()
	if b.stored("web").WakeFailed != want {
		b.t.Errorf("at %v it has %v", b.now.Sub(start), b.services["web"].Annotations)
	}
	return b
}

func (b *bench) chosen(service, want string) {
	b.t.Helper()
	if got := b.services[service].Annotations[annotation.HoldChosen]; got != want {
		b.t.Errorf("%s is held by %s, want %s", service, got, want)
	}
}

func TestAnsweringHTTP(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"a failed wake is remembered through sleeps, until a pod is ready": func(b *bench) {
			b.annotate("web", "probe-paths=/healthz")
			b.asleep()
			b.call("web").after(4 * time.Minute).wakeFailed(false).after(time.Minute).wakeFailed(true)
			b.restart()
			b.after(time.Hour).has("web=0").did("", "asleep: it had no ready pod when it was last up, so its probes get 503")
			b.call("web").wakeFailed(true).has("web=3")
			b.podsFollow().did("Awake, web: -idled-at -phase -unidle-targets -wake-failed, -placeholder", "awake")
		},
		"so is one that could scale nothing": func(b *bench) {
			b.annotate("web", "probe-paths=/healthz")
			b.asleep()
			b.denied["web"] = true
			b.call("web").after(5 * time.Minute).wakeFailed(true)
		},
		"and a sleep that found it broken": func(b *bench) {
			b.annotate("web", "probe-paths=/healthz")
			clear(b.ready)
			b.after(time.Hour).has("web=0").wakeFailed(true)
		},
		"a policy comes first, and the owner is told": func(b *bench) {
			b.annotate("web", "hold=", "waiting-page=true", "idle-after=", "unidle=true")
			b.policies = []*networkingv1.NetworkPolicy{{}}
			b.after(time.Hour).did("NeedsRelay, web: packet", "awake")
		},
		"in a unit, a default has only the web's Services relayed": func(b *bench) {
			b.asUnit().annotateNamespace("waiting-page=true")
			b.setPorts("web", "http")
			b.after(0).chosen("web", "relay")
			b.chosen("api", "packet")
			b.annotate("api", "waiting-page=true")
			b.after(time.Minute).chosen("api", "relay")
		},
	})
}
