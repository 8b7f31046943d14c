package acceptance

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// kubelet probes the Service's own ports each second: in gRPC, over TLS, by TCP, and in HTTP with no answer. That last
// probe is nearly always open, and lasts for several scans.
func testKubeletsProbes(s *site) {
	const tcpPort, plainPort, tlsPort = 8080, 7000, 7001
	probe := func(handler corev1.ProbeHandler) *corev1.Probe {
		return &corev1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 30, FailureThreshold: 1 << 20}
	}
	get := func(scheme corev1.URIScheme, port int32, path string) corev1.ProbeHandler {
		return corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Scheme: scheme, Port: intstr.FromInt32(port), Path: path}}
	}
	d := echoDeployment("web", 1, "node2")
	pod := &d.Spec.Template.Spec
	pod.Containers = append(pod.Containers, *pod.Containers[0].DeepCopy())
	first, second := &pod.Containers[0], &pod.Containers[1]
	second.Name, second.Command, second.StartupProbe = "second", []string{"sleep", "infinity"}, nil
	pod.TerminationGracePeriodSeconds = new(int64(1))
	first.ReadinessProbe = probe(corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt32(tcpPort)}})
	first.LivenessProbe = probe(corev1.ProbeHandler{GRPC: &corev1.GRPCAction{Port: plainPort}})
	second.LivenessProbe = probe(get(corev1.URISchemeHTTP, plainPort, "/slow"))
	pod.Containers = append(pod.Containers, *second.DeepCopy())
	pod.Containers[2].Name, pod.Containers[2].LivenessProbe = "third", probe(get(corev1.URISchemeHTTPS, tlsPort, "/tls"))

	var ports []corev1.ServicePort
	for _, port := range []int32{tcpPort, plainPort, tlsPort} {
		ports = append(ports, corev1.ServicePort{Name: fmt.Sprint("port-", port), Protocol: corev1.ProtocolTCP, Port: port, TargetPort: intstr.FromInt32(port)})
	}
	s.expose(lab.Service{Name: "web", IP: "10.96.30.1", Ports: ports})
	inside := s.Inside(s.t, s.deploy(d)[0])

	var asked sync.Map
	answer := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Store(r.URL.Path, nil)
		switch r.URL.Path {
		case "/slow":
			<-r.Context().Done()
		case lab.GRPCHealthPath:
			lab.AnswerGRPCHealth(w, r)
		}
	})
	plain := inside.Listen(s.t, fmt.Sprint(":", plainPort))
	go func() { _ = lab.ServeGRPC(plain, answer) }()
	overTLS := &httptest.Server{Listener: inside.Listen(s.t, fmt.Sprint(":", tlsPort)), Config: &http.Server{Handler: answer, ReadHeaderTimeout: time.Minute}}
	overTLS.StartTLS()
	defer overTLS.Config.Close()
	for _, path := range []string{lab.GRPCHealthPath, "/slow", "/tls"} {
		s.eventually(func() error {
			_, has := asked.Load(path)
			return lab.Equal("whether kubelet has asked for "+path, has, true)
		})
	}

	s.kubectl("annotate", "service", "web", annotation.IdleAfter+"=20s")
	s.awaitAsleep("web")
	s.kubectl("delete", "service/web", "deployment/web")
}
