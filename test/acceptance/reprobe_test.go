package acceptance

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// The probe passes at its twentieth run. By its period that would take over nine minutes, and the client waits for
// three. A longer period would not do: a kubelet that is younger than the period first sleeps for a part of it.
func testProbingAgain(s *site) {
	const runs = 20
	d := echoDeployment("web", 0, "node2")
	probe := &corev1.Probe{PeriodSeconds: 30, TimeoutSeconds: 10}
	probe.Exec = &corev1.ExecAction{Command: []string{"sh", "-c", "date -u +%FT%T.%NZ >>/runs; test $(wc -l </runs) -ge " + fmt.Sprint(runs)}}
	d.Spec.Template.Spec.Containers[0].ReadinessProbe = probe
	s.create(d)
	// With release: probe too, the client must not get past a command that has not passed.
	address := s.expose(lab.Service{Name: "web", IP: "10.96.8.1"}.Annotated(annotation.Unidle, "true", annotation.Release, "probe"))
	s.eventually(func() error {
		return lab.Has(s.kubectl("get", "service", "web", "-o", "yaml"), annotation.WaitForKubelet)
	})
	client, node := s.client("client", "node1"), lab.Client{Host: s.Nodes[0].Host}
	s.eventually(func() error { return lab.Has(node.Get("http://127.0.0.1:10249/rules").Body, s.namespace+"/web") })

	lab.Must(s.t, client.Try(lab.TCP, lab.At(address)).Is(lab.Answered))
	answered := time.Now()
	var probed []time.Time
	for _, line := range strings.Fields(s.kubectl("exec", "deployment/web", "--", "cat", "/runs")) {
		at, err := time.Parse(time.RFC3339Nano, line)
		lab.Must(s.t, err)
		probed = append(probed, at)
	}
	if len(probed) < runs || answered.Before(probed[runs-1]) {
		s.t.Fatalf("the client was answered at %v, and the probe ran at %v", answered, probed)
	}
	var longest time.Duration
	for i := 1; i < runs; i++ {
		longest = max(longest, probed[i].Sub(probed[i-1]))
	}
	s.t.Logf("kubelet probed every %v, and at worst after %v; the client was answered %v after the probe that passed",
		probed[runs-1].Sub(probed[0])/(runs-1), longest, answered.Sub(probed[runs-1]))
	s.kubectl("delete", "service/web", "deployment/web")
}
