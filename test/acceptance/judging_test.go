package acceptance

import (
	"fmt"
	"net"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// The migration takes longer than idle-after and three report intervals.
func testMigration(s *site) {
	d := echoDeployment("web", 1, "")
	d.Spec.Template.Spec.InitContainers = []corev1.Container{{Name: "migrate", Image: "echo:lab", Command: []string{"sleep", "45"}}}
	s.expose(lab.Service{Name: "web", IP: "10.96.4.1"}.Annotated(annotation.IdleAfter, "10s"))
	s.create(d)
	s.eventually(func() error { return lab.Has(s.wakeproxy("status"), "init container migrate", "mid-rollout") })
	s.awaitPods("web", 1)
	s.awaitAsleep("web")
	lab.Must(s.t, lab.Equal("the Warnings", s.kubectl("get", "events", "--field-selector=type=Warning,involvedObject.kind=Service", "-o", "name"), ""))
}

func testFailedWakes(s *site) {
	faults := []struct {
		name, why string
		edit      func(*corev1.PodSpec)
	}{
		{"crashes", "CrashLoopBackOff", func(p *corev1.PodSpec) { p.Containers[0].Command = []string{"false"} }},
		{"homeless", "cannot be scheduled", func(p *corev1.PodSpec) { p.NodeSelector = map[string]string{"no": "node"} }},
		{"imageless", "cannot pull", func(p *corev1.PodSpec) { p.Containers[0].Image = "missing:lab" }},
	}
	// A dial that gave up just as it was answered would close in the ordinary way.
	node := lab.Client{Host: s.Nodes[0].Host}.Patient()
	for i, f := range faults {
		d := echoDeployment(f.name, 0, "")
		f.edit(&d.Spec.Template.Spec)
		s.create(d)
		s.AwaitRollout(s.t, s.namespace, "deployment/"+f.name)
		address := s.expose(lab.Service{Name: f.name, IP: fmt.Sprint("10.96.5.", 1+i)}.Annotated(annotation.IdleAfter, "20s", annotation.HoldTimeout, "1h"))
		s.eventually(func() error {
			conn, err := node.Dial(lab.TCP, lab.At(address))
			if err != nil {
				return err
			}
			// After an ordinary close it would be held, and count as use, for that whole hour.
			lab.Must(s.t, conn.(*net.TCPConn).SetLinger(0))
			lab.Must(s.t, conn.SetDeadline(time.Now().Add(time.Second)))
			lab.Greeting(conn)
			lab.Must(s.t, conn.Close())
			return lab.Equal("whether it has called for pods", len(s.Events(s.t, s.namespace, f.name, "NeedPods")) > 0, true)
		})
	}
	s.eventually(func() error { return lab.Has(s.wakeproxy("status"), faults[0].why, faults[1].why, faults[2].why) })
	// Only now may the wakes time out: a busy kubelet can take any time to find that a pod cannot start.
	s.kubectl("annotate", "--overwrite", "services", "--all", annotation.HoldTimeout+"=10s")
	for _, f := range faults {
		s.AwaitEvent(s.t, s.namespace, f.name, "WakeTimedOut", f.why)
		s.awaitAsleep(f.name)
	}
	// These can never wake, and whoever leaves the cluster would wait for them.
	s.kubectl("delete", "services,deployments", "--all")
}
