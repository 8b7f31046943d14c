package e2e

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestAnAPIServerThatSpeaksOnlyJSON(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	c.Put(t, web.With(here1), other.Annotated(unidle, "true"))
	server := c.Intercept(t, func(w http.ResponseWriter, r *http.Request, pass func()) {
		switch {
		case !strings.Contains(r.Header.Get("Accept"), runtime.ContentTypeJSON):
			w.WriteHeader(http.StatusNotAcceptable)
		case r.ContentLength > 0 && !strings.HasSuffix(r.Header.Get("Content-Type"), "json"):
			w.WriteHeader(http.StatusUnsupportedMediaType)
		default:
			r.Header.Set("Accept", runtime.ContentTypeJSON)
			pass()
		}
	})
	lab.NFTables.Start(t, n.Nodes[0].Host, c, "--master="+server)
	awaitAnswer(t, n.Pod(), clusterIP, here1)
	held := n.Pod().Patient().Start(lab.TCP, lab.At("10.96.0.11:80"))
	c.AwaitEvent(t, "default", "other", "NeedPods")
	c.PutSlices(t, other.With(here2))
	lab.Must(t, (<-held).By(here2))
}

func TestAListThatStallsIsGivenUp(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	c.Put(t, web.With(here1))
	var stalled atomic.Bool
	server := c.Intercept(t, func(w http.ResponseWriter, r *http.Request, pass func()) {
		if !strings.HasSuffix(r.URL.Path, "/services") || stalled.Swap(true) {
			pass()
			return
		}
		_, _ = w.Write([]byte("k8s\x00"))
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	lab.NFTables.Start(t, n.Nodes[0].Host, c, "--master="+server).AwaitLog(t, "reply has stalled")
	awaitAnswer(t, n.Pod(), clusterIP, here1)
}

func TestARefusalByTheAPIServerIsInAMetric(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	var credentials atomic.Pointer[string]
	credentials.Store(new("Bearer expired"))
	server := c.Intercept(t, func(_ http.ResponseWriter, r *http.Request, pass func()) {
		// The real server judges them: at first none is valid, and then those for a watch have no rights.
		if wrong := credentials.Load(); wrong != nil && (*wrong != "" || r.URL.Query().Has("watch")) {
			r.Header.Set("Authorization", *wrong)
		}
		pass()
	})
	const list, watch = `wakeproxy_api_refused{resource="services",verb="list"}`, `wakeproxy_api_refused{resource="services",verb="watch"}`
	agent := lab.NFTables.Launch(t, n.Nodes[0].Host, c, "--master="+server)
	agent.AwaitMetric(t, list, 1)
	credentials.Store(new(""))
	agent.AwaitMetric(t, watch, 1)
	agent.AwaitMetric(t, list, 0)
	credentials.Store(nil)
	agent.AwaitMetric(t, watch, 0)
}

func TestRenderReadsKubectlsDump(t *testing.T) {
	t.Parallel()
	c := lab.NewCluster(t)
	c.Put(t, web, edited(other, func(s *lab.Service) { s.Namespace = "kube-system" }))
	for _, namespace := range []string{"default", "kube-system"} {
		_, err := c.CoreV1().Pods(namespace).Create(context.Background(), &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "app"},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: "app"}}},
		}, lab.Create)
		lab.Must(t, err)
	}
	for _, format := range []string{"json", "yaml"} {
		dump := c.Kubectl(t, "", "cluster-info", "dump", "-A", "-o", format)
		lab.Must(t, lab.Has(dump, "==== START logs for"))
		lab.Must(t, lab.Has(lab.Self().Feed(t, dump, wakeproxy("render", "-f", "-")...), "default/web", "kube-system/other"))

		dir := t.TempDir()
		c.Kubectl(t, "", "cluster-info", "dump", "-A", "-o", format, "--output-directory", dir)
		lab.Must(t, os.WriteFile(filepath.Join(dir, "kustomization.yaml"), []byte("resources: [nodes.yaml]\n"), 0o644))
		lab.Must(t, lab.Has(lab.Self().Run(t, wakeproxy("render", "-R", "-f", dir)...), "default/web", "kube-system/other"))
		lab.Must(t, lab.Has(lab.Self().Exec(t, lab.Command{Args: wakeproxy("render", "-f", dir)}).Log(), "no Service; -R reads"))
	}
}
