package acceptance

import (
	"os"
	"path/filepath"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const ingressURL = "http://192.168.10.11:30443/"

func testNginxBehindTraefik(s *site) {
	s.apply("traefik.yaml")
	s.kubectl("apply", "-f", filepath.Join(lab.Root(), "deploy", "example"))
	// Traefik takes up a change at most every two seconds, so the pod must outlast that, as the manual says.
	s.kubectl("patch", "deployment", "hello", "-p",
		`{"spec":{"template":{"spec":{"containers":[{"name":"web","lifecycle":{"preStop":{"sleep":{"seconds":5}}}}]}}}}`)
	s.AwaitRollout(s.t, s.namespace, "deployment/hello")
	// Other tests share this Traefik. A rule for all paths would get their requests whenever their own route is missing.
	s.kubectl("create", "ingress", "hello", "--rule=/=hello:http", "--rule=/index.html=hello:http")
	s.awaitPods("hello", 1)
	s.eventually(func() error {
		return lab.Has(s.outside().Waiting(5*time.Second).Get(ingressURL).Body, "Welcome to nginx")
	})

	s.kubectl("annotate", "--overwrite", "service", "hello", annotation.IdleAfter+"=10s")
	s.awaitAsleep("hello")
	lab.Must(s.t, lab.Has(s.outside().Get(ingressURL).Body, "Welcome to nginx"))
	s.AwaitEvent(s.t, s.namespace, "hello", "Waking", "deployment/hello to 1", "a connection is waiting")

	testProbesAndTheWaitingPage(s)
}

func testProbesAndTheWaitingPage(s *site) {
	const probeURL = ingressURL + "index.html"
	lab.Need(s.t, "chromium")
	s.kubectl("annotate", "--overwrite", "service", "hello", annotation.IdleAfter+"=1h", annotation.ProbePaths+"=/index.html", annotation.WaitingPage+"=true")
	// It starts slowly enough for the page to be seen.
	s.kubectl("patch", "deployment", "hello", "-p",
		`{"spec":{"template":{"spec":{"containers":[{"name":"web","readinessProbe":{"initialDelaySeconds":10}}]}}}}`)
	s.wakeproxy("wake hello --wait")
	s.AwaitRollout(s.t, s.namespace, "deployment/hello")
	s.awaitPods("hello", 1)
	calls := func() int { return len(s.Events(s.t, s.namespace, "hello", "NeedPods")) }
	callsBefore := calls()
	monitor := lab.NewTraffic(s.t).Add(time.Second, func() error { return s.outside().Get(probeURL).Is(200) })
	sleepUnderProbes := func() {
		s.t.Helper()
		s.kubectl("annotate", "--overwrite", "service", "hello", annotation.IdleAfter+"=10s")
		s.awaitAsleep("hello")
		s.kubectl("annotate", "--overwrite", "service", "hello", annotation.IdleAfter+"=1h")
	}

	sleepUnderProbes()
	monitor.Let(s.t, 10)
	lab.Must(s.t, lab.Equal("the state that a probe is told", s.outside().Get(probeURL).Header.Get("Wakeproxy-State"), "asleep"))
	lab.Must(s.t, lab.Equal("the calls for pods", calls(), callsBefore))
	lab.Must(s.t, lab.Has(s.outside().Get(ingressURL).Body, "Welcome to nginx"))

	sleepUnderProbes()
	// Another cluster's browser may run now, and two cannot share a profile. The lab removes it at the end.
	profile, err := os.MkdirTemp("", "chromium")
	lab.Must(s.t, err)
	s.Outside.Start(s.t, lab.Command{Args: []string{
		"chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--disable-component-update", "--no-proxy-server",
		"--user-data-dir=" + profile, "--remote-debugging-port=9222", ingressURL,
	}})
	for _, title := range []string{"Starting", "Welcome to nginx!"} {
		s.eventually(func() error {
			return lab.Has(s.outside().Get("http://127.0.0.1:9222/json/list").Body, `"title": "`+title+`"`)
		})
	}
	monitor.Finish(s.t)
	probes, _ := monitor.Counts()
	s.t.Logf("all %d probes got 200", probes)
	s.kubectl("delete", "service/hello", "deployment/hello")
}
