package e2e

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func reportOf(c *lab.Cluster, node string) (report.Report, error) {
	lease, err := c.CoordinationV1().Leases(report.Namespace).Get(context.Background(), node, lab.Get)
	if err != nil {
		return report.Report{}, err
	}
	return report.Decode(lease.Annotations[report.Annotation])
}

func TestNoReportClaimsQuietThatWasNotSeen(t *testing.T) {
	t.Parallel()
	// Conntrack forgets a connection that was reset after 10 s.
	const blindTime = 11 * time.Second
	n, c := lab.NewNetwork(t), lab.NewCluster(t)
	c.Deploy(t)
	c.Put(t, web.Annotated(annotation.IdleAfter, "1h").With(here1))
	var hasHung atomic.Bool
	hanging := make(chan struct{})
	server := c.Intercept(t, func(_ http.ResponseWriter, r *http.Request, pass func()) {
		if !strings.Contains(r.URL.Path, "/leases") || hasHung.Swap(true) {
			pass()
			return
		}
		close(hanging)
		<-r.Context().Done()
	})
	agent := watchedNFTables.Start(t, n.Nodes[0].Host, c, "--master="+server, "--report-interval=12s")
	awaitReport := func(check func(report.Report, report.Service) error) {
		t.Helper()
		lab.Eventually(t, func() error {
			r, err := reportOf(c, "node1")
			if err != nil {
				return err
			}
			return check(r, r.Services["default/web"])
		})
	}

	select {
	case <-hanging:
	case <-time.After(lab.Patience):
		t.Fatal("it never reported")
	}
	conn := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
	lab.Must(t, lab.Greeting(conn).Is(lab.Answered))
	lab.Must(t, conn.(*net.TCPConn).SetLinger(0))
	lab.Must(t, conn.Close())
	awaitReport(func(_ report.Report, s report.Service) error { return lab.Equal("the client", s.Client, n.Pod().IP) })

	agent.Signal(syscall.SIGSTOP)
	time.Sleep(blindTime)
	resumed := time.Now()
	agent.Signal(syscall.SIGCONT)
	awaitReport(func(r report.Report, s report.Service) error {
		return lab.Equal("whether the quiet began again", !s.Used && max(r.Watched, s.Quiet).Duration() <= time.Since(resumed), true)
	})
}

func TestNodesComeAndGo(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	addNode := func(name string, labels map[string]string) {
		w.PutNode(t, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}, Status: lab.NodeObject(1).Status})
	}
	addNode("elastic", map[string]string{"type": "virtual-kubelet"})
	n := w.tenant(t)
	n.app("web", 1, sleepsAlone...)
	status := func() string {
		p := lab.Self().Exec(t, lab.Command{Args: n.command("status")})
		return p.Output() + p.Log()
	}
	first, _ := w.StartController(t, w.Config.Host)
	// The node gets a minute for its first report.
	lab.Within(t, time.Minute+lab.Patience, func() error {
		time.Sleep(time.Second)
		return lab.Has(status(), "awake", "node elastic has never reported", "--nodes-without-agent")
	})
	first.Stop(t)
	lab.Must(t, lab.Has(status(), "no controller is running", "node elastic has never reported"))

	// While the second node is slow to confirm the sleep, a third joins, and has no agent yet.
	w.agents[1].Signal(syscall.SIGSTOP)
	defer w.agents[1].Signal(syscall.SIGCONT)
	slow, err := reportOf(w.Cluster, "node2")
	lab.Must(t, err)
	slow.Interval = report.MillisOf(time.Minute)
	n.Kubectl(t, "", "annotate", "--overwrite", "-n", report.Namespace, "lease", "node2", report.Annotation+"="+slow.Encode())
	w.StartController(t, w.Config.Host, "--nodes-without-agent=type=virtual-kubelet")
	lab.Eventually(t, func() error { return lab.Equal("the phase", n.state("web").Phase, annotation.Settling) })
	began := n.state("web").IdledAt
	time.Sleep(time.Until(began.Add(time.Second)))
	addNode("joiner", nil)
	lab.Throughout(t, time.Second, func() error { return lab.Equal("the phase", n.state("web").Phase, annotation.Settling) })
	slow.Confirms = 1 << 40
	n.Kubectl(t, "", "annotate", "--overwrite", "-n", report.Namespace, "lease", "node2", report.Annotation+"="+slow.Encode())
	n.awaitAsleep("web", "web")
	lab.Must(t, lab.Equal("when the sleep began", n.state("web").IdledAt, began))

	n.annotate("web", annotation.IdleAfter+"=1h")
	n.scaleWeb(1)
	n.awaitAwake("web")
	n.awaitStatus("node node")
	if text := status(); strings.Contains(text, "elastic") || strings.Contains(text, "no controller") {
		t.Errorf("status says:\n%s", text)
	}
}
