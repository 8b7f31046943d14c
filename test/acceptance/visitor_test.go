package acceptance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

// slowStart is longer than each visitor's connect timeout: 5 s for HAProxy, and 30 s for Traefik and Go.
const slowStart = 40 * time.Second

// testFirstVisitors needs the Traefik of testNginxBehindTraefik. Its own namespace has HAProxy and the Go client.
func testFirstVisitors(s *site) {
	s.apply("haproxy.yaml")
	s.create(echoDeployment("stranger", 1, "node1"))
	goClient := s.client("client", "node2")
	stranger := s.Inside(s.t, s.awaitPods("stranger", 1)[0]).Waiting(nodes.Patience)
	haproxy := s.awaitPods("haproxy", 1)[0].Status.PodIP
	var traefiksServices string
	s.eventually(func() error {
		ip := s.Kubectl(s.t, "", "get", "pods", "-n", "ingress", "-l", "app=traefik", "-o", "jsonpath={.items[*].status.podIP}")
		traefiksServices = "http://" + ip + ":8080/api/http/services"
		return lab.Equal("whether Traefik has an address", ip != "", true)
	})

	units := map[string]func(*site){}
	for _, policy := range []string{"open", "guarded"} {
		for _, front := range []string{"traefik", "haproxy", "go"} {
			name := policy + "-" + front
			ip := fmt.Sprint("10.96.9.", 1+len(units))
			visit := map[string]func() lab.Page{
				"traefik": func() lab.Page { return s.outside().Get(ingressURL + name) },
				"haproxy": func() lab.Page { return goClient.Get("http://" + haproxy + ":8000/" + ip) },
				"go":      func() lab.Page { return getAsGoDoes(goClient, ip+":80") },
			}[front]
			units[name] = func(unit *site) {
				unit.deploySlowUnit(ip)
				if policy == "guarded" {
					unit.apply("default-deny.yaml")
				}
				unit.eventually(func() error { return lab.Has(visit().Body, "from the slow pod") })
				oldPod := "http://" + unit.awaitPods("web", 1)[0].Status.PodIP + ":"
				unit.wakeproxy("idle --timeout=3m web")
				unit.awaitAsleep("web")
				if front == "traefik" { // it takes up a change at most every two seconds
					unit.eventually(func() error {
						servers := goClient.Get(traefiksServices + "/" + name + "-web-80@kubernetes").Body
						return errors.Join(lab.Has(servers, "http://"+ip+":"), lab.Equal("whether it has the old pod", strings.Contains(servers, oldPod), false))
					})
				}

				began := time.Now()
				answer := make(chan lab.Page, 1)
				go func() { answer <- visit() }()
				unit.AwaitEvent(unit.t, name, "web", "Waking", "a connection is waiting")
				denied, err := stranger.Dial(lab.TCP, lab.At(ip+":80"))
				lab.Must(unit.t, err)
				defer denied.Close()
				_, err = io.WriteString(denied, "GET /stranger HTTP/1.0\r\n\r\n")
				lab.Must(unit.t, err)

				page := <-answer
				lab.Must(unit.t, page.Is(http.StatusOK))
				lab.Must(unit.t, lab.Has(page.Body, "from the slow pod"))
				lab.Must(unit.t, lab.Equal("whether the pod was slow", time.Since(began) > slowStart, true))
				unit.t.Logf("the first request took %v", time.Since(began).Round(100*time.Millisecond))
				unit.checkStranger(denied, policy == "open")
				unit.kubectl("delete", "namespace", name, "--wait=false")
			}
		}
	}
	s.together(units)
	s.kubectl("delete", "deployments", "--all")
}

// checkStranger goes by the pod's own log.
func (s *site) checkStranger(conn net.Conn, isAdmitted bool) {
	if !isAdmitted {
		lab.Must(s.t, conn.SetDeadline(time.Now().Add(5*time.Second)))
	}
	answer, _ := io.ReadAll(conn)
	lab.Must(s.t, lab.Equal("whether the stranger was answered", len(answer) > 0, isAdmitted))
	s.eventually(func() error {
		return lab.Equal("whether the stranger reached the pod", strings.Contains(s.kubectl("logs", "deployment/web"), "/stranger"), isAdmitted)
	})
}

// deploySlowUnit makes the namespace a unit by the two annotations that it needs, and sets nothing else of ours.
func (s *site) deploySlowUnit(clusterIP string) {
	s.kubectl("annotate", "namespace", s.namespace, annotation.IdleAfter+"=1h", annotation.Together+"=true")
	d := lab.Deployment("web", 1, nil)
	d.Spec.Template.Spec.TerminationGracePeriodSeconds = new(int64(1))
	container := &d.Spec.Template.Spec.Containers[0]
	container.Image = "pause:lab"
	container.Command = []string{"sh", "-ec", fmt.Sprintf(`sleep %.0f
		echo 'daemon off; events {} http { access_log /dev/stdout; server { listen 8080; return 200 "from the slow pod"; } }' >/slow.conf
		exec nginx -c /slow.conf`, slowStart.Seconds())}
	container.ReadinessProbe = &corev1.Probe{}
	container.ReadinessProbe.TCPSocket = &corev1.TCPSocketAction{Port: intstr.FromInt32(8080)}
	s.create(d)
	s.expose(lab.Service{Name: "web", IP: clusterIP, Only: corev1.IPv4Protocol, Ports: []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(8080)}}})
	s.kubectl("create", "ingress", "web", "--rule=/"+s.namespace+"=web:80")
	s.awaitPods("web", 1)
}

// getAsGoDoes has the connect timeout of http.DefaultTransport.
func getAsGoDoes(from lab.Client, address string) lab.Page {
	client := http.Client{Timeout: nodes.Patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			conn, err := from.Waiting(30*time.Second).Dial(lab.TCP, lab.At(address))
			if err != nil {
				return nil, err
			}
			return conn, conn.SetDeadline(time.Time{})
		},
	}}
	return lab.Fetch(&client, "http://"+address)
}
