package acceptance

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

// The enforcer drops what is queued at each change of a pod, and friend may reach nothing but web's pods.
func testWakingUnderPolicy(s *site) {
	d := echoDeployment("web", 1, "node1")
	probe := &corev1.Probe{PeriodSeconds: 1, TimeoutSeconds: 10}
	probe.Exec = &corev1.ExecAction{Command: []string{"test", "-e", "/ready"}}
	d.Spec.Template.Spec.Containers[0].ReadinessProbe = probe
	s.create(d)
	address := s.expose(lab.Service{Name: "web", IP: "10.96.6.1"}.Annotated(annotation.Unidle, "true"))
	friend, stranger := s.client("friend", "node2"), s.client("stranger", "node1")
	s.apply("policies.yaml")
	// Until its enforcer has heard of a new pod, the policy itself drops what friend sends there.
	becomeReady := func() {
		s.eventually(func() error {
			ip := s.kubectl("get", "pods", "-l", "app=web", "-o", "jsonpath={.items[*].status.podIP}")
			return lab.Has(s.Nodes[1].Run(s.t, "nft", "list", "ruleset"), "ip saddr "+friend.IP.String()+" ip daddr "+ip+" ")
		})
		s.eventually(func() error {
			return s.operator.Try(s.t, "kubectl exec -n "+s.namespace+" deployment/web -- touch /ready")
		})
	}
	becomeReady()
	s.awaitAnswer(friend, address)
	s.eventually(func() error { return stranger.Waiting(2*time.Second).Try(lab.TCP, lab.At(address)).Is(lab.Dropped) })
	sleep := func() {
		s.wakeproxy("idle --timeout=3m web")
		s.awaitAsleep("web")
	}

	sleep()
	denied, err := stranger.Dial(lab.UDP, lab.At(address))
	lab.Must(s.t, err)
	defer denied.Close()
	_, err = denied.Write([]byte("?"))
	lab.Must(s.t, err)
	var held []<-chan lab.Result
	for _, to := range lab.Twins(address) {
		held = append(held, friend.Start(lab.TCP, to), friend.Start(lab.UDP, to)) // a datagram is sent only once
	}
	becomeReady()
	for _, result := range held {
		r := <-result
		lab.Must(s.t, r.Is(lab.Answered))
		lab.Must(s.t, lab.Equal("the client's address", lab.Six(r.Seen.Addr()), lab.Six(friend.IP)))
	}
	for _, n := range s.Nodes {
		s.eventually(func() error {
			resent := lab.Client{Host: n.Host}.Get("http://127.0.0.1:10249/metrics").
				Metric(fmt.Sprintf(`wakeproxy_hold_outcomes_total{namespace=%q,outcome="resent",service="web"}`, s.namespace))
			return lab.Equal("whether "+n.Name+" has sent any again", resent > 0, true)
		})
	}
	lab.Must(s.t, denied.SetDeadline(time.Now().Add(2*time.Second)))
	r, _ := lab.Hear(denied)
	lab.Must(s.t, r.Is(lab.Dropped))

	// Its policy keeps friend from the unidler too.
	s.kubectl("annotate", "service", "web", annotation.Hold+"=relay")
	sleep()
	blocked := friend.Start(lab.TCP, lab.At(address))
	s.AwaitEvent(s.t, s.namespace, "web", "UnidlerPortBlocked", friend.IP.String(), "node2")
	becomeReady()
	lab.Must(s.t, (<-blocked).Is(lab.Answered))
	s.kubectl("delete", "service/web", "deployment/web") // no pod of it would become ready by itself
}

// Kubelet makes its first probe after an hour, so only the node's own can release the request.
func testReleaseOnProbe(s *site) {
	d := lab.Deployment("web", 0, nil)
	container := &d.Spec.Template.Spec.Containers[0]
	container.Image = "nginx:stable-alpine"
	container.Ports = []corev1.ContainerPort{{Name: "http", ContainerPort: 80}}
	container.ReadinessProbe = &corev1.Probe{InitialDelaySeconds: 3600}
	container.ReadinessProbe.HTTPGet = &corev1.HTTPGetAction{Port: intstr.FromString("http"), Path: "/index.html"}
	s.create(d)
	ports := []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromString("http")}}
	address := s.expose(lab.Service{Name: "web", IP: "10.96.7.1", Ports: ports}.Annotated(annotation.Unidle, "true", annotation.Release, "probe"))
	s.eventually(func() error {
		return lab.Has(s.kubectl("get", "service", "web", "-o", "yaml"), `[{"scheme":"http","port":80,"path":"/index.html"}]`)
	})
	node := lab.Client{Host: s.Nodes[0].Host}
	s.eventually(func() error { return lab.Has(node.Get("http://127.0.0.1:10249/rules").Body, s.namespace+"/web") })

	lab.Must(s.t, lab.Has(node.Waiting(nodes.Patience).Get("http://"+address).Body, "Welcome to nginx"))
	ready := s.kubectl("get", "pods", "-o", `jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}`)
	lab.Must(s.t, lab.Equal("whether the pod is ready", strings.TrimSpace(ready), "False"))
	s.kubectl("delete", "service/web", "deployment/web")
}
