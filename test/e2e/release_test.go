package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// waking is as a controller leaves a Service that it has scaled up.
var waking = sleepy.Annotated(annotation.Release, "probe", annotation.IdledAt, "2026-01-01T00:00:00Z", annotation.PhaseKey, "waking")

func TestReleaseOnAProbe(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		var status, probes, strays atomic.Int32
		status.Store(http.StatusServiceUnavailable)
		go func() {
			_ = http.Serve(n.Nodes[0].Endpoints.Listen(t, ":7000"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				probes.Add(1)
				isFirst := r.URL.String() == "/ready?full=1"
				if !isFirst && r.URL.String() != "/moved" || r.Host != "shop.example" || r.Header.Get("X-Probe") != "yes" {
					strays.Add(1)
				}
				// Like kubelet, a node must follow a redirect within the pod, and take one to another host for a pass.
				if isFirst {
					http.Redirect(w, r, "/moved", http.StatusFound)
					return
				}
				w.Header().Set("Location", "http://"+there1+":7000/elsewhere")
				w.WriteHeader(int(status.Load()))
			}))
		}()
		byProbe := waking.Annotated(annotation.ReadinessProbes, `[{"scheme":"http","port":7000,"path":"/ready?full=1","headers":{"Host":["shop.example"],"X-Probe":["yes"]}}]`)
		// The second pod's port accepts too, but nothing answers its probe.
		relay := byProbe.With(here1+" unready", there1+" unready")
		packet := edited(relay.Annotated(annotation.Hold, "packet"), func(s *lab.Service) {
			*s = lab.Service{Name: "other", IP: "10.96.0.11", Annotations: s.Annotations, Endpoints: s.Endpoints}
		})
		store := lab.NewManifests(t, relay, packet)
		agent := p.Start(t, n.Nodes[0].Host, store)
		lab.Throughout(t, 500*time.Millisecond, func() error { return lab.Equal("the probes while nothing waits", probes.Load(), 0) })

		var held []<-chan lab.Result
		for _, address := range []string{clusterIP, "10.96.0.11:80"} {
			for _, to := range lab.Twins(address) {
				for _, protocol := range rules.Protocols {
					held = append(held, n.Pod().Patient().Start(protocol, to))
				}
			}
		}
		agent.AwaitMetric(t, waitingForWeb, 6)
		lab.Eventually(t, func() error { return lab.Equal("whether it has probed often", probes.Load() > 80, true) })
		lab.Must(t, lab.Equal("the number that wait while the probe fails", agent.Metric(waitingForWeb), 6))

		status.Store(http.StatusFound)
		for _, result := range held {
			lab.Must(t, (<-result).By(here1))
		}
		// Later connections take the kernel's path.
		r := n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP))
		lab.Must(t, lab.Equal("the client's address", r.Seen.Addr(), n.Pod().IP))
		lab.Must(t, lab.Equal("the requests that were not the probe", strays.Load(), 0))

		// A pod that fails again is left, and Kubernetes' word then stands.
		status.Store(http.StatusInternalServerError)
		agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		again := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		store.Put(t, sleepy.Annotated(annotation.Release, "probe").With(here1+" unready", there1))
		lab.Must(t, (<-again).By(there1))
	})
}

func TestReleaseOnAPortThatAccepts(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		for i, way := range []string{"relay", "packet"} {
			port := 7000 + i
			s := waking.Annotated(annotation.Hold, way).With(fmt.Sprint(there1, " unready port=", port))
			byDefault := other.Annotated(unidle, "true").With(here2 + " unready")
			agent := p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, s, byDefault))
			held := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
			n.Pod().Patient().Start(lab.UDP, lab.At(clusterIP))
			n.Pod().Patient().Start(lab.TCP, lab.At("10.96.0.11:80"))
			agent.AwaitMetric(t, waitingForWeb, 2)
			lab.Throughout(t, 300*time.Millisecond, func() error { return lab.Equal("the number that wait", agent.Metric(waitingForWeb), 2) })
			go lab.Echo(n.Nodes[1].Endpoints.Listen(t, fmt.Sprint(":", port)))
			lab.Must(t, (<-held).By(there1))
			// With no probe, nothing shows that a datagram would be taken.
			lab.Must(t, lab.Equal("the datagrams that wait", agent.Metric(waitingForWeb), 1))
			agent.AwaitMetric(t, strings.Replace(waitingForWeb, "web", "other", 1), 1)
			agent.Kill()
			n.Nodes[0].Run(t, "conntrack", "-F") // or the next agent would find that connection still waiting
		}
	})
}

func TestNoReleasePastAProbeThatOnlyKubeletCanMake(t *testing.T) {
	onEach(t, watchedBackends[:1], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, waking.Annotated(annotation.ReadinessProbes, annotation.WaitForKubelet).With(there1+" unready"))
		agent := p.Start(t, n.Nodes[0].Host, store)
		held := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		lab.Throughout(t, 500*time.Millisecond, func() error { return lab.Equal("the number that wait", agent.Metric(waitingForWeb), 1) })
		store.Put(t, sleepy.With(there1))
		lab.Must(t, (<-held).By(there1))
	})
}

func TestPodsThatNeverAnswerTakeOnlyTheirNamespacesTurns(t *testing.T) {
	onEach(t, watchedBackends[:1], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		var probes atomic.Int32
		go func() {
			_ = http.Serve(n.Nodes[0].Endpoints.Listen(t, ":7000"), http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				probes.Add(1)
				defer probes.Add(-1) // the agent gives a probe up after some seconds, and begins another
				<-r.Context().Done()
			}))
		}()
		silent := waking.Annotated(annotation.ReadinessProbes, `[{"scheme":"http","port":7000,"path":"/"}]`)
		var all []lab.Service
		for i := range 70 {
			s := lab.Service{Namespace: "careless", Name: fmt.Sprint("s", i), IP: fmt.Sprint("10.96.1.", 1+i), Annotations: silent.Annotations}
			all = append(all, s.With(here1+" unready", here2+" unready"))
		}
		p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, append(all, waking.With(there1+" unready"))...))
		for _, s := range all {
			dial(t, n.Pod(), lab.TCP, lab.At(s.IP+":80"))
		}
		lab.Eventually(t, func() error { return lab.Equal("the probes that hang", probes.Load(), 32) })
		lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).By(there1))
	})
}
