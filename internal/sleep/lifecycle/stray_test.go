package lifecycle

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// addPrimary makes a Service that selects some of a workload's pods, by a label that they are given as they run.
func (b *bench) addPrimary(workload string) {
	b.addService("primary", workload)
	b.editService("primary", func(s *corev1.ServiceSpec) { s.Selector["role"] = "primary" })
}

func TestAServiceOfNoKnownWorkload(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"keeps up the one that it may lead to, and follows once that is named": func(b *bench) {
			b.addPrimary("web")
			b.after(time.Hour).did("SleepRefused", "awake: Service primary may lead to the pods of deployment/web")
			b.annotate("primary", "targets=deployment/web")
			b.after(time.Hour).podsFollow().has("web=0").call("primary").has("web=3")
		},
		"or lets it sleep, if it is said to have none": func(b *bench) {
			b.addPrimary("web")
			b.annotate("primary", "targets=none")
			b.after(time.Hour).has("web=0")
		},
		"or is only for metrics": func(b *bench) {
			b.addPrimary("web")
			b.setPorts("primary", "metrics")
			b.after(time.Hour).has("web=0")
		},
		"or has other labels": func(b *bench) {
			b.addPrimary("web")
			b.editWorkload("web", func(w *workload.Workload) { w.PodLabels = map[string]string{"app": "web", "role": "front"} })
			b.after(time.Hour).has("web=0")
		},
		"keeps a unit up": func(b *bench) {
			b.asUnit().addPrimary("worker")
			b.after(time.Hour).has(unitUp).says("awake: Service primary may lead to the pods of deployment/worker")
		},
		"also with no selector, if its endpoint is a pod of the unit": func(b *bench) {
			b.asUnit().addService("manual", "")
			b.editService("manual", func(s *corev1.ServiceSpec) { s.Selector = nil })
			b.otherSlices = []*group.Slice{{Service: "manual", Ready: true, FirstEndpoint: netip.MustParseAddr("10.244.1.5")}}
			b.after(time.Hour).has(unitUp)
			if reason := b.events[0].Message; !strings.HasPrefix(reason, "Service manual may lead to the pods of deployment/worker") {
				b.t.Errorf("the reason is %q", reason)
			}
			b.otherSlices[0].FirstEndpoint = netip.MustParseAddr("198.51.100.1")
			b.after(time.Hour).has(unitAsleep)
		},
		"is in the workload's group": func(b *bench) {
			b.addPrimary("web")
			index := group.NewIndex(limits)
			index.Set(group.ServiceRef("primary"), b.services["primary"])
			index.Set(b.workloads["web"].Ref(), b.workloads["web"])
			if refs, _ := index.Component(b.workloads["web"].Ref()); !slices.Contains(refs, group.ServiceRef("primary")) {
				b.t.Errorf("the component is %v", refs)
			}
		},
	})
}
