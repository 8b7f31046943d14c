package lifecycle

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

func (b *bench) awaits(want string) *bench {
	b.t.Helper()
	var names []string
	for _, outcome := range b.last.Outcomes {
		for _, s := range outcome.Awaited {
			names = append(names, s.Name)
		}
	}
	if got := strings.Join(names, " "); got != want {
		b.t.Errorf("at %v clients wait for %q, want %q", b.now.Sub(start), got, want)
	}
	return b
}

func TestWhosePodsAClientWaitsFor(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"from a call until one is ready": func(b *bench) {
			b.asleep()
			b.awaits("").call("web").awaits("web").podsFollow().awaits("")
		},
		"only while the calls are repeated": func(b *bench) {
			b.asleep()
			b.call("web").after(30 * time.Second).call("web").after(30 * time.Second).awaits("web")
			b.after(10 * time.Second).awaits("").call("web").awaits("web")
		},
		"all of a unit, with the one that was called first": func(b *bench) {
			b.asUnit().asleep()
			b.call("web").awaits("web api")
			b.ready["api"] = true
			b.after(0).awaits("web")
		},
		"not in a wake that nobody waits for": func(b *bench) {
			b.asleep()
			b.annotate("web", "idle-after=never")
			b.after(0).awaits("").says("waking")
		},
		"not every pod of the namespace, for a Service with no selector": func(b *bench) {
			b.annotate("web", "targets=deployment/web")
			b.asleep()
			b.editService("web", func(s *corev1.ServiceSpec) { s.Selector = nil })
			b.call("web").awaits("").says("waking")
		},
	})
}
