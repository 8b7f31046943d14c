package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func (n *tenant) annotateNamespace(changes ...string) {
	n.kubectl(append([]string{"annotate", "--overwrite", "namespace", n.namespace}, changes...)...)
}

func (n *tenant) apply(manifest string) {
	n.Kubectl(n.t, manifest, "apply", "-n", n.namespace, "-f", "-")
}

// podsOfBothNodes returns a client under each back end.
func (n *tenant) podsOfBothNodes() []lab.Client { return []lab.Client{n.Pod(), {Host: n.Nodes[1].Pod}} }

// repeat does something again and again, until the test ends.
func (n *tenant) repeat(pause time.Duration, do func()) {
	done := make(chan struct{})
	var repeater sync.WaitGroup
	repeater.Go(func() {
		for {
			do()
			select {
			case <-done:
				return
			case <-time.After(pause):
			}
		}
	})
	n.t.Cleanup(func() {
		close(done)
		repeater.Wait()
	})
}

// knock keeps connecting, whatever the answer.
func (n *tenant) knock(c lab.Client, address string) {
	n.repeat(500*time.Millisecond, func() { c.Waiting(time.Second).Try(lab.TCP, lab.At(address)) })
}

func (n *tenant) checkRefusedAndAsleep(service, address string) {
	n.t.Helper()
	n.awaitNoEndpoints(service)
	for _, c := range n.podsOfBothNodes() {
		lab.Eventually(n.t, func() error { return c.Waiting(time.Second).Try(lab.TCP, lab.At(address)).Is(lab.Refused) })
	}
	lab.Must(n.t, lab.Equal("the calls for pods", len(n.Events(n.t, n.namespace, service, "NeedPods")), 0))
}

const cronJob = `
apiVersion: batch/v1
kind: CronJob
metadata: {name: report, labels: {app: report}, annotations: {team: shop, wakeproxy.io/cronjobs: suspend}}
spec:
  schedule: "0 0 1 1 *"
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: report, image: lab}]}}}}`

func (n *tenant) awaitSuspended(want string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		return lab.Equal("whether the CronJob is suspended", n.kubectl("get", "cronjob/report", "-o", "jsonpath={.spec.suspend}"), want)
	})
}

// newUnit has the Services web and api, a worker, and a CronJob that sleeps with it.
func (n *tenant) newUnit(annotations ...string) (web string) {
	web = n.app("web", 2)
	n.app("api", 1)
	n.deploy(lab.Deployment("worker", 3, nil))
	n.awaitPods("worker", 3)
	n.apply(cronJob)
	n.annotateNamespace(append(annotations, annotation.Together+"=true")...)
	return web
}

func (n *tenant) awaitUnitAsleep() {
	n.t.Helper()
	n.awaitAsleep("web", "web")
	n.awaitAsleep("api", "api")
	n.awaitPods("worker", 0)
	n.awaitSuspended("true")
}

func (n *tenant) awaitUnitUp() {
	n.t.Helper()
	for app, count := range map[string]int{"web": 2, "api": 1, "worker": 3} {
		n.awaitPods(app, count)
	}
	n.awaitSuspended("false")
}

// metric returns one of the controller's, for the tenant's namespace.
func (n *tenant) metric(controller, name, mode, service string) float64 {
	labels := fmt.Sprintf("mode=%q,namespace=%q", mode, n.namespace)
	if service != "" {
		labels += fmt.Sprintf(",service=%q", service)
	}
	return lab.Client{Host: lab.Self()}.Get(controller + "/metrics").Metric(name + "{" + labels + "}")
}

func (n *tenant) awaitSavings(controller, mode string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		return lab.Equal("the wakes", n.metric(controller, "wakeproxy_service_wakes_total", mode, "web"), 1)
	})
	seconds := n.metric(controller, "wakeproxy_service_asleep_seconds_total", mode, "web")
	cores := n.metric(controller, "wakeproxy_cpu_core_seconds_saved_total", mode, "") / seconds
	mebibytes := n.metric(controller, "wakeproxy_memory_byte_seconds_saved_total", mode, "") / seconds / (1 << 20)
	lab.Must(n.t, lab.Equal("what is saved in a second", fmt.Sprintf("%.2f cores, %.0f MiB", cores, mebibytes), "0.50 cores, 128 MiB"))
}

func (n *tenant) appWithRequests() (address string) {
	d := lab.Deployment("web", 2, nil)
	n.deploy(d)
	n.kubectl("set", "resources", "deployment/web", "--requests=cpu=250m,memory=64Mi")
	n.kubectl("rollout", "status", "deployment/web")
	return n.service("web", "web")
}

func applicationTests(controller string) map[string]func(*tenant) {
	return map[string]func(*tenant){
		"another Service follows, and a metrics port wakes nothing": func(n *tenant) {
			n.app("web", 1)
			external := n.newService("external", "web")
			external.Spec.Ports[1].Name = "http-metrics"
			n.PutService(n.t, external)
			metrics := external.Spec.ClusterIP + ":81"
			for _, c := range n.podsOfBothNodes() {
				n.knock(c, metrics)
			}
			n.annotate("web", annotation.IdleAfter+"=10s", annotation.IgnorePorts+"=81")
			n.awaitAsleep("external", "web")
			n.checkRefusedAndAsleep("external", metrics)
			lab.Must(n.t, lab.Has(lab.Self().Run(n.t, wakeproxy("explain", metrics, "--node=node1", "--kubeconfig", n.Admin)...), "refused", "the port is ignored"))
			n.connect(external.Spec.ClusterIP + ":80")
			n.awaitAwake("web")
			n.checkNoWarning()
		},
		"the pods behind a Service can be ignored": func(n *tenant) { testIgnoredPods(n, "service/%s/scraper") },
		"the pods of a namespace can be ignored":   func(n *tenant) { testIgnoredPods(n, "namespace/%s") },
		"a Namespace's defaults are for Services that come later, and leave nothing": func(n *tenant) {
			n.annotateNamespace(annotation.IdleAfter + "=1h")
			n.app("web", 2)
			n.annotateNamespace(annotation.IdleAfter + "=10s")
			n.awaitAsleep("web", "web")
			n.annotateNamespace(annotation.IdleAfter + "-")
			n.awaitPods("web", 2)
			lab.Eventually(n.t, func() error { return lab.Equal("the annotations", len(n.annotations("web")), 0) })
		},
		"a unit's own pods are not use, and one connection wakes all": func(n *tenant) {
			web := n.newUnit(annotation.IdleAfter + "=1h")
			for _, pod := range n.pods("worker") {
				node := n.Nodes[pod.Spec.NodeName[len("node")]-'1']
				n.knock(lab.Client{Host: node.Endpoints, From: netip.MustParseAddr(pod.Status.PodIP)}, web)
			}
			n.annotateNamespace(annotation.IdleAfter + "=10s")
			// The lab's pods go at once, and the knocking from their addresses then wakes it, perhaps before the sleep is announced.
			n.AwaitEvent(n.t, n.namespace, "api", "Waking", "deployment/worker to 3", "a connection is waiting")
			n.awaitUnitUp()
		},
		"an outsider on a headless Service's port keeps a unit up": func(n *tenant) {
			n.newUnit(annotation.IdleAfter + "=1h")
			n.kubectl("expose", "deployment/worker", "--cluster-ip=None", fmt.Sprint("--port=", lab.PodPort))
			conn := dial(n.t, n.Pod(), lab.TCP, netip.AddrPortFrom(netip.MustParseAddr(n.pods("worker")[0].Status.PodIP), lab.PodPort))
			lab.Must(n.t, lab.Greeting(conn).Is(lab.Answered))
			n.annotateNamespace(annotation.IdleAfter + "=10s")
			// A client this new may yet be listed as the unit's own, so a sleep may begin. It must be called off.
			before := n.pods("worker")[0].UID
			n.awaitStatus(n.Pod().IP.String())
			n.awaitAwake("web")
			n.staysUp("web")
			lab.Must(n.t, lab.Equal("the worker's first pod", n.pods("worker")[0].UID, before))
			lab.Must(n.t, conn.Close())
			n.awaitUnitAsleep()
			n.AwaitEvent(n.t, n.namespace, "web", "Asleep", "the rest of its unit")
		},
		"so does one on a port that only a headless Service lists, with no unit": func(n *tenant) {
			n.deploy(lab.Deployment("web", 1, nil))
			n.awaitPods("web", 1)
			n.kubectl("expose", "deployment/web", "--name=direct", "--cluster-ip=None", fmt.Sprint("--port=", lab.PodPort))
			pod := n.pods("web")[0]
			conn := dial(n.t, n.Pod(), lab.TCP, netip.AddrPortFrom(netip.MustParseAddr(pod.Status.PodIP), lab.PodPort))
			lab.Must(n.t, lab.Greeting(conn).Is(lab.Answered))
			web := n.newService("web", "web", annotation.IdleAfter, "1h")
			web.Spec.Ports = web.Spec.Ports[1:]
			n.PutService(n.t, web)
			n.awaitStatus(n.Pod().IP.String())
			n.annotate("web", annotation.IdleAfter+"=10s")
			n.staysUp("web")
			lab.Must(n.t, conn.Close())
			n.awaitAsleep("web", "web")
		},
		"a Job keeps a unit up, and wakes it": func(n *tenant) {
			n.newUnit(annotation.IdleAfter + "=10s")
			n.awaitUnitAsleep()
			status := n.run("status")
			if !regexp.MustCompile(`^NAME.*\nnamespace/\w+ +asleep .* 4 workloads.*\n$`).MatchString(status) {
				n.t.Errorf("the status is:\n%s", status)
			}
			n.kubectl("create", "job", "manual", "--from=cronjob/report")
			n.awaitUnitUp()
			n.awaitAwake("web") // the wake ends after its pods are ready
			n.staysUp("web")
			n.awaitStatus("job/manual is running")
			n.kubectl("delete", "job/manual")
			n.awaitUnitAsleep()
		},
		"a window wakes it": func(n *tenant) {
			n.app("web", 1, sleepsAlone...)
			n.awaitAsleep("web", "web")
			n.annotate("web", annotation.Awake+"=Mon-Sun 00:00-24:00 Asia/Tokyo")
			n.AwaitEvent(n.t, n.namespace, "web", "Waking", "its window is open")
			n.awaitAwake("web")
			n.staysUp("web")
			n.awaitStatus("WINDOW", "00:00-00:00 JST", "its window is open until")
			n.annotate("web", annotation.Awake+"=office hours")
			n.AwaitEvent(n.t, n.namespace, "web", "SleepRefused", "Mon-Fri 08:00-19:00 Europe/Berlin")
		},
		"what a sleep saves": func(n *tenant) {
			address := n.appWithRequests()
			n.annotate("web", annotation.IdleAfter+"=10s")
			n.awaitAsleep("web", "web")
			n.awaitNoEndpoints("web")
			n.connect(address)
			n.awaitSavings(controller, "real")
			lab.Eventually(n.t, func() error {
				return lab.Has(n.run("status", "-o", "json"), `"wakes": 1`, `"milliCPU": 500`, `"memoryBytes": 134217728`)
			})
		},
		"what it would save": func(n *tenant) {
			address := n.appWithRequests()
			n.annotateNamespace(annotation.Observe+"=true", annotation.IdleAfter+"=10s")
			n.awaitStatus("would have been asleep since")
			n.staysUp("web")
			n.connect(address)
			n.awaitSavings(controller, "observed")
			n.awaitStatus("used on node")
			if status := n.run("status", "-o", "wide"); !regexp.MustCompile(`\ds \(observed\) +1 +500m +128Mi`).MatchString(status) {
				n.t.Errorf("the status is:\n%s", status)
			}
			n.scaleWeb(0)
			n.checkRefusedAndAsleep("web", address)
		},
		"KEDA is paused and resumed, if it goes by CPU alone": testKEDAByCPU,
		"KEDA with a minimum of 0 keeps a pod that is in use": func(n *tenant) { testKEDAByQueue(n, 0) },
		"KEDA with a minimum of 1 hears a message in a sleep": func(n *tenant) { testKEDAByQueue(n, 1) },
		"a deploy wakes it, and a broken one fails":           testDeploys,
		"the controller may only suspend a CronJob":           testTheControllerMayOnlyPause,
	}
}

// It runs alone, as TestController does.
func TestApplications(t *testing.T) {
	w := newWorld(t)
	controller, metrics := w.StartController(t, w.Config.Host)
	controller.AwaitLog(t, "Watching for idle Services")
	for _, tests := range []map[string]func(*tenant){applicationTests(metrics), httpTests} {
		var wg sync.WaitGroup
		for name, test := range tests {
			wg.Go(func() { t.Run(name, func(t *testing.T) { test(w.tenant(t)) }) })
		}
		wg.Wait()
	}
	if log := controller.Log(); strings.Contains(log, "Failed to watch") {
		t.Errorf("the controller has logged:\n%s", log)
	}

	t.Run("leave brings a unit back", func(t *testing.T) {
		// Some of these could never wake.
		w.Kubectl(t, "", "delete", "services", "-A", "--field-selector=metadata.name=web")
		n := w.tenant(t)
		n.newUnit(annotation.IdleAfter + "=1h")
		n.run("idle", "--all")
		n.awaitUnitAsleep()
		// This one is paused, and its wake has KEDA keep a pod.
		paused := w.tenant(t)
		paused.app("web", 1, annotation.IdleAfter, "1h")
		keda := paused.standInForKEDA(0, "rabbitmq")
		paused.awaitScalerKnown()
		paused.awaitStatus("scaledobject/web wants pods")
		keda.hasMessage.Store(false)
		paused.awaitAsleep("web", "web")
		paused.annotate("web", annotation.Paused+"=true")
		keda.stop()
		lab.Must(t, lab.Equal("the exit code", controller.Stop(t), 0))
		w.Kubectl(t, "", "run", "started", "--image=none", "--annotations="+annotation.Reprobe+"=3")

		lab.Self().Run(t, wakeproxy("leave", "--kubeconfig", w.Admin)...)
		n.awaitUnitUp()
		paused.awaitPods("web", 1)
		left := w.Kubectl(t, "", "get", "services,endpointslices,sleepgroups,deployments,statefulsets,cronjobs,scaledobjects,pods", "-A", "-o", "yaml", "--show-managed-fields")
		for _, ours := range []string{annotation.Inherited, "status.wakeproxy.io", annotation.UnitName, "SleepGroup", "manager: wakeproxy\n", annotation.Reprobe, workload.ForceActivation} {
			lab.Must(t, lab.Equal("whether there is "+ours, strings.Contains(left, ours), false))
		}
	})
}

// These are the ones in which the nodes have a part. It runs alone, as TestController does.
func TestApplicationsBesideKubeProxy(t *testing.T) {
	w := newWorldWithoutAgents(t)
	for i, proxies := range [][2]lab.Proxy{{watchedNFTables, lab.KubeProxyNFTables}, {lab.IPTables, lab.KubeProxyIPTables}} {
		proxies[1].Start(t, w.Nodes[i].Host, w.Cluster)
		proxies[0].BesideKubeProxy().Start(t, w.Nodes[i].Host, w.Cluster, fmt.Sprint("--report-interval=", reportInterval))
	}
	_, metrics := w.StartController(t, w.Config.Host)
	tests := applicationTests(metrics)
	maps.Copy(tests, httpTests)
	var wg sync.WaitGroup
	for _, name := range []string{
		"another Service follows, and a metrics port wakes nothing",
		"a unit's own pods are not use, and one connection wakes all",
		"one that is only probed sleeps, and wakes for a request",
		"real requests between probes keep it up",
	} {
		wg.Go(func() { t.Run(name, func(t *testing.T) { tests[name](w.tenant(t)) }) })
	}
	wg.Wait()
}

// testIgnoredPods takes the value of ignore-sources, with a place for the scraper's namespace.
func testIgnoredPods(n *tenant, sources string) {
	monitoring := n.tenant(n.t)
	clients := n.podsOfBothNodes()
	scraper := lab.Service{Name: "scraper", Namespace: monitoring.namespace, IP: monitoring.newService("scraper", "").Spec.ClusterIP}
	n.Put(n.t, scraper.With(clients[0].IP.String(), clients[1].IP.String()))
	address := n.app("web", 1, annotation.IdleAfter, "10s", annotation.IgnoreSources, fmt.Sprintf(sources, monitoring.namespace))
	for _, c := range clients {
		n.knock(c, address)
	}
	n.awaitAsleep("web", "web")
	n.checkRefusedAndAsleep("web", address)
	n.Put(n.t, scraper.With(clients[1].IP.String()))
	n.awaitPods("web", 1)
}

func testTheControllerMayOnlyPause(n *tenant) {
	n.apply(cronJob)
	asController := n.Kubeconfig(n.t, n.Config.Host, n.AccountToken(n.t, "wakeproxy-controller"))
	patch := func(text string) string {
		p := lab.Self().Start(n.t, lab.Command{Args: []string{"kubectl", "--kubeconfig", asController, "--cache-dir", n.t.TempDir(), "-n", n.namespace, "patch", "cronjob/report", "--dry-run=server", "--type=merge", "-p", text}})
		p.Wait(n.t)
		return p.Output() + p.Log()
	}
	for text, want := range map[string]string{
		`{"spec":{"suspend":true}}`: "patched",
		`{"spec":{"jobTemplate":{"spec":{"template":{"spec":{"hostPID":true}}}}}}`: "nothing of the spec",
		`{"spec":{"timeZone":"UTC"}}`:                   "nothing of the spec",
		`{"metadata":{"annotations":{"team":null}}}`:    "no annotation",
		`{"metadata":{"annotations":{"other":"x"}}}`:    "no annotation",
		`{"metadata":{"labels":{"app":"another-app"}}}`: "labels, owners or finalizers",
	} {
		lab.Eventually(n.t, func() error { return lab.Has(patch(text), want) })
	}
}
