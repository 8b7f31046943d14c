package e2e

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// webChart leaves replicas out, as a chart does for an autoscaler. With an image named broken, the pods never start.
var webChart = map[string]string{
	"Chart.yaml": "{apiVersion: v2, name: web, version: 1.0.0}",
	"templates/web.yaml": fmt.Sprintf(`
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata:
      labels: {app: web}
      annotations: {%s: "{{ if eq .Values.image "broken" }}yes{{ end }}"}
    spec:
      containers: [{name: server, image: "{{ .Values.image }}"}]`, lab.NeverStarts),
}

// testDeploys shows that a wait which begins after the wake is for real pods. One that begins in the milliseconds before
// it is a race, which the benchmark measures.
func testDeploys(n *tenant) {
	lab.Need(n.t, "helm")
	chart := n.t.TempDir()
	lab.Must(n.t, os.Mkdir(filepath.Join(chart, "templates"), 0o755))
	for name, text := range webChart {
		lab.Must(n.t, os.WriteFile(filepath.Join(chart, name), []byte(text), 0o644))
	}
	connection := []string{"--kubeconfig", n.Admin, "--namespace", n.namespace}
	upgrade := func(image string, flags ...string) []string {
		return append(append([]string{"helm", "upgrade", "--install", "web", chart, "--set=image=" + image}, flags...), connection...)
	}
	rolloutStatus := func(timeout string) []string {
		return append([]string{"kubectl", "rollout", "status", "deployment/web", "--timeout=" + timeout}, connection...)
	}
	deployDuringSleep := func(image string) {
		n.run("idle", "web")
		n.awaitAsleep("web", "web")
		lab.Self().Run(n.t, upgrade(image)...)
		lab.Eventually(n.t, func() error { return lab.Equal("the replicas", n.replicas("web"), 1) })
	}
	lab.Self().Run(n.t, upgrade("one", "--wait")...)
	n.service("web", "web", annotation.IdleAfter, "1h")

	deployDuringSleep("two")
	lab.Self().Run(n.t, rolloutStatus(lab.Patience.String())...)
	lab.Must(n.t, lab.Equal("the image that runs", n.pods("web")[0].Spec.Containers[0].Image, "two"))
	n.AwaitEvent(n.t, n.namespace, "web", "Awake", "deployment/web has a new pod template")

	deployDuringSleep("broken")
	fails(n.t, lab.Self(), lab.Command{Args: rolloutStatus("2s")}, "timed out")
	fails(n.t, lab.Self(), lab.Command{Args: upgrade("broken", "--wait", "--timeout=2s")}, "UPGRADE FAILED")
}
