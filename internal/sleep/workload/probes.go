package workload

import (
	"net/http"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// secretHeaders stay out of a Service's annotations, which more people may read than the workload.
var secretHeaders = []string{"Authorization", "Proxy-Authorization", "Cookie"}

// probesOf returns those that a pod must pass to be ready, as far as a node can make them.
func probesOf(pod *corev1.PodSpec) (probes []annotation.Probe) {
	for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		for _, p := range []*corev1.Probe{c.StartupProbe, c.ReadinessProbe} {
			if probe := convertProbe(p, c.Ports); probe.Port != 0 {
				probes = append(probes, probe)
			}
		}
	}
	return probes
}

// convertProbe returns one with no port for a probe that runs a command, speaks gRPC or goes to another host.
func convertProbe(p *corev1.Probe, ports []corev1.ContainerPort) annotation.Probe {
	switch {
	case p == nil:
	case p.TCPSocket != nil && p.TCPSocket.Host == "":
		return annotation.Probe{Scheme: annotation.TCP, Port: portNumber(p.TCPSocket.Port, ports)}
	case p.HTTPGet != nil && p.HTTPGet.Host == "":
		get := p.HTTPGet
		probe := annotation.Probe{Scheme: annotation.HTTP, Port: portNumber(get.Port, ports), Path: "/" + strings.TrimPrefix(get.Path, "/"), Headers: http.Header{}}
		if get.Scheme == corev1.URISchemeHTTPS {
			probe.Scheme = annotation.HTTPS
		}
		for _, h := range get.HTTPHeaders {
			if !slices.Contains(secretHeaders, http.CanonicalHeaderKey(h.Name)) {
				probe.Headers.Add(h.Name, h.Value)
			}
		}
		return probe
	}
	return annotation.Probe{}
}

func portNumber(port intstr.IntOrString, named []corev1.ContainerPort) uint16 {
	for _, p := range named {
		if port.Type == intstr.String && p.Name == port.StrVal {
			return uint16(p.ContainerPort)
		}
	}
	return uint16(port.IntVal)
}
