package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// podMonitor has the fields that the Prometheus operator turns into a job.
type podMonitor struct {
	Spec struct {
		PodMetricsEndpoints []struct {
			HonorLabels bool
			Relabelings []struct {
				SourceLabels []string
				TargetLabel  string
			}
		}
	}
}

// job returns what the operator would make of a PodMonitor, for one pod.
func (m podMonitor) job(name, node, address string) string {
	endpoint := m.Spec.PodMetricsEndpoints[0]
	var relabelings []string
	for _, r := range endpoint.Relabelings {
		relabelings = append(relabelings, fmt.Sprintf("{source_labels: %s, target_label: %s}", lab.JSON(r.SourceLabels), r.TargetLabel))
	}
	return fmt.Sprintf(`
- job_name: %[1]s
  honor_labels: %[2]t
  relabel_configs: [%[3]s]
  static_configs:
  - targets: ["%[4]s"]
    labels: {namespace: kube-system, pod: %[1]s, __meta_kubernetes_pod_name: %[1]s, __meta_kubernetes_pod_node_name: %[5]s}`,
		name, endpoint.HonorLabels, strings.Join(relabelings, ", "), address, node)
}

type alertRules struct {
	Groups []struct {
		Rules []struct{ Alert, Expr string }
	}
}

type dashboard struct {
	Panels []struct {
		Title   string
		Targets []struct{ Expr string }
	}
}

// A prometheus is a real one.
type prometheus struct {
	t   *testing.T
	url string
}

func startPrometheus(t *testing.T, jobs string) prometheus {
	dir := t.TempDir()
	config := filepath.Join(dir, "prometheus.yaml")
	lab.Must(t, os.WriteFile(config, []byte("global: {scrape_interval: 2s}\nscrape_configs:"+jobs), 0o644))
	const address = "127.0.0.1:19090"
	lab.Self().Start(t, lab.Command{Args: []string{"prometheus", "--config.file", config, "--storage.tsdb.path", dir, "--web.listen-address", address}})
	return prometheus{t, "http://" + address}
}

// await waits for a query's answer to have some parts.
func (p prometheus) await(query string, parts ...string) {
	p.t.Helper()
	lab.Eventually(p.t, func() error {
		answer := lab.Self().Exec(p.t, lab.Command{Args: []string{"promtool", "query", "instant", p.url, query}})
		if err := lab.Has(answer.Output(), append(parts, "=>")...); err != nil || strings.Contains(answer.Output(), "NaN") {
			return fmt.Errorf("%s gives %q%s", query, answer.Output(), answer.Log())
		}
		return nil
	})
}

// exposeMetrics returns an address at which the lab itself can scrape an agent.
func exposeMetrics(t *testing.T, agent *lab.Agent) string {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		page := agent.Get("/metrics")
		w.Header().Set("Content-Type", page.Header.Get("Content-Type"))
		fmt.Fprint(w, page.Body)
	}))
	server.Start()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func TestTheAlertsAndTheDashboardOnRealMetrics(t *testing.T) {
	t.Parallel()
	lab.Need(t, "prometheus", "promtool")
	objects := objectsIn(t, lab.Self().Run(t, helmTemplate(t, "--set=image=x,monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true")...))
	lab.Self().Run(t, "promtool", "check", "rules", filepath.Join(lab.Root(), "deploy", "monitoring", "alerts.yaml"))
	alerts := map[string]string{}
	for _, r := range decoded[struct{ Spec alertRules }](t, objects["PrometheusRule/kube-system/wakeproxy"]).Spec.Groups[0].Rules {
		alerts[r.Alert] = r.Expr
	}

	w := newWorldWithoutAgents(t)
	node1 := w.Nodes[0].Host
	node2 := w.Nodes[1].Host
	first := lab.NFTables.Start(t, node1, w.Cluster, "--service-metrics", fmt.Sprint("--report-interval=", reportInterval))
	lab.KubeProxyNFTables.Start(t, node2, w.Cluster, "--kubeconfig="+w.Kubeconfig(t, w.Config.Host, lab.ProxyToken))
	second := lab.NFTables.BesideKubeProxy().Start(t, node2, w.Cluster, fmt.Sprint("--report-interval=", reportInterval))
	controller, controllerURL := w.StartController(t, w.Config.Host)
	controllerAddress, err := url.Parse(controllerURL)
	lab.Must(t, err)
	agents := decoded[podMonitor](t, objects["PodMonitor/kube-system/wakeproxy"])
	controllers := decoded[podMonitor](t, objects["PodMonitor/kube-system/wakeproxy-controller"])
	p := startPrometheus(t, agents.job("first", "node1", exposeMetrics(t, first))+agents.job("second", "node2", exposeMetrics(t, second))+
		controllers.job("controller", "node1", controllerAddress.Host))
	p.await("sum(up) == 3")
	p.await("wakeproxy_controller_leader == 1")
	for _, query := range alerts {
		p.await("absent(" + query + ")")
	}
	// fires waits until an alert's condition holds, with some labels.
	fires := func(alert string, labels ...string) {
		t.Helper()
		p.await(alerts[alert], labels...)
		delete(alerts, alert)
	}

	n := w.tenant(t)
	web := n.app("web", 2, unidle, "true")
	n.run("idle", "web")
	n.awaitAsleep("web", "web")
	p.await(`rate(wakeproxy_replica_seconds_saved_total{namespace="` + n.namespace + `"}[1m]) > 0`)
	n.connect(web)
	n.app("steady", 1, unidle, "true")
	panels := decoded[dashboard](t, []byte(decoded[corev1.ConfigMap](t, objects["ConfigMap/kube-system/wakeproxy-dashboard"]).Data["wakeproxy.json"])).Panels
	lab.Must(t, lab.Equal("the number of panels", len(panels), 19))
	ranges := strings.NewReplacer("$__rate_interval", "5m", "$__range", "1h")
	for _, panel := range panels {
		for _, target := range panel.Targets {
			p.await(ranges.Replace(target.Expr))
		}
	}

	n.deploy(lab.Deployment("broken", 0, map[string]string{lab.NeverStarts: "true"}))
	broken := n.service("broken", "broken", unidle, "true", annotation.HoldTimeout, "1s")
	p.await(`wakeproxy_hold_outcomes_total{instance="node1",service="broken"}`)
	p.await(`wakeproxy_group_wake_failures_total{group="broken"}`)
	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(broken)).Is(lab.Broken))
	fires("WakeproxyHeldConnectionsFail", `namespace="`+n.namespace+`"`, `service="broken"`)
	fires("WakeproxyWakesTimeOut", `namespace="`+n.namespace+`"`, `group="broken"`)
	// Nothing says which of the two workloads behind this Service a wake is to start.
	for _, name := range []string{"blue", "green"} {
		d := lab.Deployment(name, 0, nil)
		d.Spec.Selector.MatchLabels["app"], d.Spec.Template.Labels["app"] = "pair", "pair"
		n.deploy(d)
	}
	pair := n.service("pair", "pair", unidle, "true", annotation.HoldTimeout, "1s")
	p.await(`wakeproxy_group_wake_failures_total{group="pair"}`)
	p.await(`wakeproxy_hold_outcomes_total{instance="node1",service="pair"}`)
	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(pair)).Is(lab.Broken))
	fires("WakeproxyCannotScaleUp", `group="pair"`)

	node2.Run(t, "ip", "link", "add", "cilium_host", "type", "veth", "peer", "cilium_net")
	fires("WakeproxyCannotHold", `instance="node2"`)
	w.PutService(t, tooLarge())
	fires("WakeproxyServiceTooLarge")
	for repairs := range 5 {
		node1.Run(t, "nft", "flush", "chain", "ip", "wakeproxy", "dispatch")
		first.AwaitMetric(t, "wakeproxy_repairs_total", float64(repairs+1))
		lab.Eventually(t, func() error {
			return lab.Has(node1.Run(t, "nft", "list", "chain", "ip", "wakeproxy", "dispatch"), "vmap")
		})
	}
	fires("WakeproxyRulesKeepBeingChanged", `instance="node1"`)

	// Nothing in the API changes while the node cannot repair its rules: another program has made the table its own.
	node1.Start(t, lab.Command{
		Args: []string{"bash", "-c", `exec nft -i < <(echo 'delete table ip wakeproxy; add table ip wakeproxy { flags owner; }'; exec sleep 300)`},
		// The sleep then ends with nft.
		Namespaces: syscall.CLONE_NEWPID,
	})
	lab.Eventually(t, func() error { return lab.Has(first.Get("/syncError").Body, `"current":true`) })
	p.await("wakeproxy_sync_lag_seconds > 30")
	fires("WakeproxyRulesStale", `instance="node1"`)

	controller.Stop(t)
	fires("WakeproxyHasNoController")
	w.Kubectl(t, "", "delete", "clusterrolebinding", "wakeproxy")
	w.KillAPIServer()
	fires("WakeproxyCannotReachAPIServer", `instance="node1"`)
	w.StartAPIServer(t)
	fires("WakeproxyRefusedByAPIServer", `instance="node1"`)
	lab.Must(t, lab.Equal("the alerts that were not tried", fmt.Sprint(alerts), "map[]"))
}

// tooLarge returns a Service that is past the limit of ports times addresses.
func tooLarge() *corev1.Service {
	s := lab.Service{Name: "large", IP: "10.96.0.99", Only: corev1.IPv4Protocol}
	for port := range int32(300) {
		s.Ports = append(s.Ports, corev1.ServicePort{Name: fmt.Sprint("p", port), Port: 1 + port, Protocol: corev1.ProtocolTCP})
	}
	object := s.Object()
	for i := range 220 {
		object.Spec.ExternalIPs = append(object.Spec.ExternalIPs, fmt.Sprint("198.51.100.", 1+i))
	}
	return object
}
