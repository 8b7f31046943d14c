package workload

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// secretHeaders stay out of a Service's annotations, which more people may read than the workload.
var secretHeaders = []string{"Authorization", "Proxy-Authorization", "Cookie"}

// probesOf returns the probes that a pod must pass to be ready. If a node could not make all of them in full,
// the error says why, and completes "the workload has".
func probesOf(pod *corev1.PodSpec) (probes []annotation.Probe, err error) {
	if len(pod.ReadinessGates) > 0 {
		return nil, errors.New("a readiness gate")
	}
	for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		for _, p := range []*corev1.Probe{c.StartupProbe, c.ReadinessProbe} {
			if p == nil {
				continue
			}
			probe, err := convertProbe(p, c.Ports)
			if err != nil {
				return nil, fmt.Errorf("a probe in container %s that %w", c.Name, err)
			}
			probes = append(probes, probe)
		}
	}
	return probes, nil
}

// convertProbe returns an error that completes "a probe that".
func convertProbe(p *corev1.Probe, ports []corev1.ContainerPort) (probe annotation.Probe, err error) {
	var host string
	switch get := p.HTTPGet; {
	case p.TCPSocket != nil:
		host, probe = p.TCPSocket.Host, annotation.Probe{Scheme: annotation.TCP, Port: portNumber(p.TCPSocket.Port, ports)}
	case get != nil:
		host, probe = get.Host, annotation.Probe{Scheme: annotation.HTTP, Port: portNumber(get.Port, ports), Path: "/" + strings.TrimPrefix(get.Path, "/"), Headers: http.Header{}}
		if get.Scheme == corev1.URISchemeHTTPS {
			probe.Scheme = annotation.HTTPS
		}
		for _, h := range get.HTTPHeaders {
			probe.Headers.Add(h.Name, h.Value)
		}
	case p.GRPC != nil:
		return probe, errors.New("speaks gRPC")
	default:
		return probe, errors.New("runs a command")
	}
	secret := slices.IndexFunc(secretHeaders, func(name string) bool { return probe.Headers[name] != nil })
	switch {
	case host != "":
		return probe, errors.New("names a host")
	case probe.Port == 0:
		return probe, errors.New("names a port which the container lacks")
	case secret >= 0:
		return probe, fmt.Errorf("sends the secret header %s", secretHeaders[secret])
	case p.SuccessThreshold > 1:
		return probe, errors.New("has a successThreshold above 1")
	}
	return probe, nil
}

func portNumber(port intstr.IntOrString, named []corev1.ContainerPort) uint16 {
	for _, p := range named {
		if port.Type == intstr.String && p.Name == port.StrVal {
			return uint16(p.ContainerPort)
		}
	}
	return uint16(port.IntVal)
}
