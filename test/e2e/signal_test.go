package e2e

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// The test plays OpenShift's controller, which acts only on an Event that is not from before
// idled-at and is later than the last one.
func TestFortyWakesGiveFortyEvents(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	var failNext atomic.Bool
	server := c.Intercept(t, func(w http.ResponseWriter, r *http.Request, pass func()) {
		if strings.HasSuffix(r.URL.Path, "/events") && failNext.Swap(false) {
			http.Error(w, "injected", http.StatusInternalServerError)
		} else {
			pass()
		}
	})
	s := edited(web, func(s *lab.Service) { s.Ports = lab.TCPOnly })
	c.Put(t, s.With(here1))
	agent := watchedNFTables.Start(t, n.Nodes[0].Host, c, "--master="+server)
	watch, err := c.CoreV1().Events("default").Watch(context.Background(), metav1.ListOptions{FieldSelector: "reason=NeedPods"})
	lab.Must(t, err)
	defer watch.Stop()

	var last time.Time
	for cycle := range 40 {
		idledAt := time.Now()
		if cycle >= 20 { // as if the node's clock were an hour behind
			idledAt = idledAt.Add(time.Hour)
		}
		idledAt = idledAt.Truncate(time.Second)
		failNext.Store(cycle%2 == 1)
		c.Put(t, s.Annotated(annotation.OpenShiftIdledAt, idledAt.Format(time.RFC3339)))
		agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		agent.AwaitRules(t, "hold-")
		held := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		for fresh := false; !fresh; {
			select {
			case <-time.After(lab.Patience):
				t.Fatalf("cycle %d had no Event", cycle)
			case change := <-watch.ResultChan():
				e := change.Object.(*corev1.Event)
				if fresh = e.Count == 1; fresh && (e.LastTimestamp.Time.Before(idledAt) || !e.LastTimestamp.After(last) ||
					e.Type != corev1.EventTypeNormal || e.InvolvedObject.Kind != "Service" || e.InvolvedObject.Name != "web") {
					t.Fatalf("cycle %d, idled at %v, last Event at %v: %+v", cycle, idledAt, last, e)
				}
				last = e.LastTimestamp.Time
			}
		}
		c.Put(t, s.With(here1))
		lab.Must(t, (<-held).By(here1))
		agent.AwaitMetric(t, "wakeproxy_endpoints", 2)
	}
	lab.Must(t, lab.Equal("the number of Events", len(c.Events(t, "default", "web", "NeedPods")), 40))

	// One that goes unanswered is repeated. And without the right to write Leases the agent goes on.
	c.Put(t, other.Annotated(annotation.IdleAfter, "10s"))
	agent.AwaitRules(t, "default/other")
	held := n.Pod().Patient().Start(lab.TCP, lab.At("10.96.0.11:80"))
	lab.Eventually(t, func() error {
		events := c.Events(t, "default", "other", "NeedPods")
		return lab.Equal("whether one Event was repeated", len(events) == 1 && events[0].Count > 1, true)
	})
	agent.AwaitLog(t, "Could not report use")
	c.PutSlices(t, other.With(here2))
	lab.Must(t, (<-held).By(here2))
}
