package e2e

import (
	"fmt"
	"net/http"
	"path"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// The first release has other chains and maps, so with nftables every Service moves.
func TestAnUpgradeFromEachReleaseLosesNoConnection(t *testing.T) {
	t.Parallel()
	for _, release := range lab.Releases(t) {
		t.Run(release.String(), func(t *testing.T) {
			onEach(t, []lab.Proxy{lab.NFTables, lab.IPTables}, func(t *testing.T, today lab.Proxy, n *lab.Network) {
				sticky := edited(other.With(pool(20)...), func(s *lab.Service) { s.Affinity = 600 })
				node := n.Nodes[0].Host
				stickyOutside := edited(sticky, func(s *lab.Service) { s.Name, s.IP, s.ExternalIP = "third", "10.96.0.12", "198.51.100.3" })
				store := lab.NewManifests(t, exposed.With(here1, there1), sticky, stickyOutside)
				agent := today.At(release).Start(t, node, store)
				traffic := busyNetwork(t, n)
				for _, to := range slices.Concat(lab.Twins("10.96.0.11:80"), lab.Twins("10.96.0.12:80"), lab.Twins("198.51.100.3:80")) {
					bound := n.Out().Patient().Try(lab.TCP, to).Server.Addr().String()
					traffic.Add(5*time.Millisecond, func() error { return n.Out().Patient().Try(lab.TCP, to).By(bound) })
				}
				agent.Stop(t)
				today.Start(t, node, store)
				traffic.Let(t, 200)
				traffic.Finish(t)
				quiet(t, n)
				lab.Must(t, lab.Same("the rules, against a clean start's", cleanStart(t, today, store), today.Listing(t, node)))
			})
		})
	}
}

func TestAClientKeepsItsHashedEndpointThroughAnUpgrade(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, balancedBy(exposed, rules.SourceHash).With(pool(20)...))
	node := n.Nodes[0].Host
	agent := lab.NFTables.At(lab.LastRelease(t)).Start(t, node, store)
	traffic := lab.NewTraffic(t)
	for i := range byte(4) {
		for _, to := range lab.Twins(clusterIP) {
			client := n.OutFrom(1 + i).Patient()
			hashed := client.Try(lab.TCP, to).Server.Addr().String()
			traffic.Add(5*time.Millisecond, func() error { return client.Try(lab.TCP, to).By(hashed) })
		}
	}
	agent.Stop(t)
	lab.NFTables.Start(t, node, store)
	traffic.Let(t, 200)
	traffic.Finish(t)
	lab.Must(t, lab.Same("the rules, against a clean start's", cleanStart(t, lab.NFTables, store), lab.NFTables.Listing(t, node)))
}

func TestWhatEachReleasePutToSleepOrLeftHalfWayWakesWithItsCounts(t *testing.T) {
	t.Parallel()
	w := newWorldWithoutAgents(t)
	for _, release := range lab.Releases(t) {
		t.Run(release.String(), func(t *testing.T) {
			n := w.tenant(t)
			// The release's requests to scale the workloads that are named here never arrive.
			var stuck sync.Map
			server := w.Intercept(t, func(_ http.ResponseWriter, r *http.Request, pass func()) {
				if _, isStuck := stuck.Load(path.Base(path.Dir(r.URL.Path))); isStuck && isStep(r) {
					<-r.Context().Done()
					return
				}
				pass()
			})
			start := func(binary, server string, release lab.Release) (processes []*lab.Process) {
				w.agents = nil
				for i, p := range []lab.Proxy{lab.NFTables, lab.IPTables} {
					w.agents = append(w.agents, p.At(release).Start(t, w.Nodes[i].Host, w.Cluster, fmt.Sprint("--report-interval=", reportInterval)))
					processes = append(processes, w.agents[i].Process)
				}
				w.Controller = binary
				controller, _ := w.StartController(t, server, "--leader-elect=false")
				return append(processes, controller)
			}
			released := start(release.Binary(t), server, release)
			address := n.app("web", 3, annotation.IdleAfter, "1h")
			idle := func(n *tenant, service string) {
				lab.Self().Run(t, release.Binary(t), "idle", service, "--timeout=2m", "--kubeconfig", w.Admin, "-n", n.namespace)
				n.awaitAsleep(service, service)
			}
			idle(n, "web")
			idledAt := n.state("web").IdledAt
			for _, name := range []string{"sleeping", "waking"} {
				n.deploy(lab.Deployment(name+"-worker", 1, nil))
				n.app(name, 2, unidle, "true", annotation.Targets, "deployment/"+name+",deployment/"+name+"-worker")
			}
			stuck.Store("sleeping-worker", true)
			n.annotate("sleeping", annotation.PhaseKey+"=requested")
			idle(n, "waking")
			stuck.Store("waking-worker", true)
			lab.Must(t, n.needPods(n.namespace, "waking"))
			n.awaitPods("waking", 2)
			n.awaitPods("sleeping", 0)
			var unit *tenant
			if release != lab.Releases(t)[0] { // the first has no units
				unit = w.tenant(t)
				unit.newUnit(annotation.IdleAfter + "=1h")
				idle(unit, "web")
				unit.awaitUnitAsleep()
			}
			for _, p := range released {
				p.Stop(t)
			}

			start(lab.Wakeproxy(), w.Config.Host, "")
			for _, name := range []string{"sleeping", "waking"} {
				n.awaitPods(name, 2)
				n.awaitPods(name+"-worker", 1)
				n.awaitAwake(name)
			}
			if unit != nil {
				unit.awaitStatus("asleep", "4 workloads")
				lab.Must(t, unit.needPods(unit.namespace, "web"))
				unit.awaitUnitUp()
			}
			n.awaitStatus("asleep", "deployment/web")
			n.awaitWebHeld()
			lab.Must(t, lab.Equal("when it fell asleep", n.state("web").IdledAt, idledAt))
			n.connect(address)
			n.awaitPods("web", 3)
			n.awaitAwake("web")
		})
	}
}
