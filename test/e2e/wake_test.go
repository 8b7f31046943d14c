package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestAWakeWaitsForNothingElse(t *testing.T) {
	t.Parallel()
	w := newWorld(t)

	t.Run("not for writes that hang", func(t *testing.T) {
		const namespaces, neighbours = 10, 40
		var mu sync.Mutex
		hanging := map[string]int{}
		w.StartController(t, w.Intercept(t, func(_ http.ResponseWriter, r *http.Request, pass func()) {
			namespace, _, isSlow := strings.Cut(r.URL.Path, "/services/slow")
			if !isSlow {
				pass()
				return
			}
			mu.Lock()
			hanging[namespace]++
			mu.Unlock()
			<-r.Context().Done()
		}), "--leader-elect=false")
		n := w.tenant(t)
		address := n.app("web", 2, unidle, "true")
		n.run("idle", "web")
		n.awaitAsleep("web", "web")

		// The controller wants to write hold-chosen on each.
		for i := range neighbours {
			n.service(fmt.Sprint("slow", i), "none", unidle, "true")
		}
		for range namespaces - 1 {
			w.tenant(t).service("slow", "none", unidle, "true")
		}
		lab.Eventually(t, func() error {
			mu.Lock()
			defer mu.Unlock()
			return lab.Equal("the number of namespaces with a write that hangs", len(hanging), namespaces)
		})
		n.connect(address)
		n.awaitAwake("web")
		n.awaitPods("web", 2)
	})

	t.Run("not for the right to read reports", func(t *testing.T) {
		n := w.tenant(t)
		n.Kubectl(t, "", "delete", "rolebinding", "read-reports", "-n", report.Namespace)
		defer n.Kubectl(t, "", "apply", "-f", filepath.Join(lab.Root(), "deploy/controller/reports.yaml"))
		address := n.app("web", 2, sleepsAlone...)
		asController := rest.CopyConfig(w.Config)
		asController.BearerToken = w.AccountToken(t, "wakeproxy-controller")
		lab.Eventually(t, func() error {
			_, err := kubernetes.NewForConfigOrDie(asController).CoordinationV1().Leases(report.Namespace).List(n.ctx, metav1.ListOptions{})
			return lab.Equal("whether the list is forbidden", apierrors.IsForbidden(err), true)
		})
		controller, metrics := w.StartController(t, w.Config.Host, "--leader-elect=false")
		controller.AwaitLog(t, "forbidden")
		n.awaitStatus("the controller cannot list")
		n.run("idle", "web")
		n.awaitAsleep("web", "web")
		n.connect(address)
		n.awaitAwake("web")
		lab.Must(t, lab.Client{Host: lab.Self()}.Get(metrics+"/readyz").Is(200))
	})
}
