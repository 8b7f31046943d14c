package plan

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A wakeup is a Service that is released on a probe, with one endpoint.
type wakeup struct {
	*Planner
	t   *testing.T
	now time.Time
}

var podAddress = rules.AddressOf(rules.TCP, netip.MustParseAddrPort("10.244.0.1:8080"))

// become takes a state, which is "awake", "asleep" or a phase, and what the endpoint is.
func (w *wakeup) become(state, endpoint string) *wakeup {
	annotations := map[string]string{annotation.Unidle: "true", annotation.Release: "probe", annotation.Hold: "relay"} // its release shows at once
	if state != "awake" {
		annotations[annotation.IdledAt] = "2026-01-01T00:00:00Z"
	}
	if state != "awake" && state != "asleep" {
		annotations[annotation.PhaseKey] = state
	}
	u := objects(annotations, "")
	if endpoint != "none" {
		u.Slices[web] = SliceOf(&discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
			AddressType: "IPv4", Ports: []discoveryv1.EndpointPort{{Port: new(int32(podAddress.Port))}},
			Endpoints: []discoveryv1.Endpoint{{Addresses: []string{podAddress.IP.String()}, Conditions: discoveryv1.EndpointConditions{
				Ready: new(endpoint == "ready"), Serving: new(endpoint == "ready"), Terminating: new(endpoint == "terminating"),
			}}},
		})
	}
	w.Apply(u)
	w.Plan(w.now)
	return w
}

func (w *wakeup) pass() *wakeup {
	w.SetPassed(web, podAddress.IP, []rules.Address{podAddress})
	return w
}

func (w *wakeup) is(want string) {
	w.t.Helper()
	w.Plan(w.now)
	plan := w.Plans()[0]
	got := "served"
	if plan.Held() {
		got = "held"
	}
	got += strings.Repeat(", tried", len(plan.Sleep.ProbeTargets))
	if got != want {
		w.t.Errorf("it is %s, want %s", got, want)
	}
}

func TestWhichEndpointsAreUsedEarly(t *testing.T) {
	for name, test := range map[string]func(*wakeup){
		"a new pod, until Kubernetes has caught up": func(w *wakeup) {
			w.become("waking", "unready").is("held, tried")
			w.pass().is("served, tried")
			w.become("waking", "ready").is("served")
			w.become("awake", "ready").is("served")
		},
		"one that others started": func(w *wakeup) {
			w.become("awake", "none").become("awake", "unready").pass().is("served, tried")
		},
		"not one that was unready when the agent started": func(w *wakeup) {
			w.become("awake", "unready").pass().is("held")
		},
		"not once it fails": func(w *wakeup) {
			w.become("waking", "unready").pass().is("served, tried")
			w.SetPassed(web, podAddress.IP, nil)
			w.is("held, tried")
		},
		"not once it terminates": func(w *wakeup) {
			w.become("waking", "unready").pass().become("waking", "terminating").is("held")
		},
		"not one that Kubernetes never calls ready": func(w *wakeup) {
			w.become("waking", "unready").pass().is("served, tried")
			w.now = w.now.Add(5 * time.Minute)
			w.is("held")
		},
		"not one that has turned unready": func(w *wakeup) {
			w.become("awake", "none").become("awake", "unready").pass().become("awake", "ready")
			w.become("awake", "unready").pass().is("held")
		},
		"not while it goes to sleep": func(w *wakeup) {
			w.become("settling", "unready").pass().is("held")
			w.become("asleep", "unready").pass().is("held")
		},
		"not a pod of before the sleep": func(w *wakeup) {
			w.become("awake", "none").become("awake", "unready").pass().become("waking", "unready").pass().is("held")
			w.become("waking", "ready").is("held")
		},
		"not a new pod with the address of one that passed": func(w *wakeup) {
			w.become("waking", "unready").pass().become("waking", "none").pass()
			w.become("waking", "unready").is("held, tried")
		},
	} {
		t.Run(name, func(t *testing.T) { test(&wakeup{planner(func(*Settings, *rules.Abilities) {}), t, start}) })
	}
}

func TestExplainTellsOfTheProbes(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(objects(map[string]string{annotation.Hold: "relay", annotation.Unidle: "true", annotation.Release: "probe", annotation.ReadinessProbes: `[{"scheme":"http","port":81,"path":"/a\n"}]`}, ""))
	p.Plan(start)
	got := fmt.Sprint(p.ExplainAddress(rules.AddressOf(rules.TCP, netip.MustParseAddrPort("10.96.0.10:80")), Client{Origin: FromPod}).Notes)
	if want := `[the node tries the pods that are starting, and uses the first that passes the probe "http://:81/a\n" and accepts a connection]`; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
