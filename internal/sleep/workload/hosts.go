package workload

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// maxHosts bounds what is kept of one pod template.
const maxHosts = 64

var (
	// hostName matches what may be a DNS name, with the end of a scheme, a user or a folder before it, and a port after it.
	hostName = regexp.MustCompile(`(//?|@)?([a-z0-9][a-z0-9.-]*)(:[0-9$])?`)
	// namesAHost matches a variable or a flag whose value is a host even if that has no dot, scheme or port.
	namesAHost = regexp.MustCompile(`(?i)host|addr|server|node|seed|peer|broker|endpoint|master|primary|^-h$`)
)

// hostsOf returns the DNS names that a pod's variables and arguments seem to have.
func hostsOf(pod *corev1.PodSpec) (hosts []string) {
	add := func(key, value string) {
		for _, m := range hostName.FindAllStringSubmatch(value, 4*maxHosts) {
			isHost := m[1] != "" || m[3] != "" || strings.Contains(m[2], ".") || len(key) < 64 && namesAHost.MatchString(key)
			if name := strings.TrimSuffix(m[2], "."); isHost && m[1] != "/" && len(hosts) < maxHosts && len(name) <= 253 && !slices.Contains(hosts, name) {
				hosts = append(hosts, strings.Clone(name))
			}
		}
	}
	for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		for _, variable := range c.Env {
			add(variable.Name, variable.Value)
		}
		previous := ""
		for _, argument := range slices.Concat(c.Command, c.Args) {
			if flag, value, joined := strings.Cut(argument, "="); joined && strings.HasPrefix(flag, "-") {
				add(flag, value)
			} else {
				add(previous, argument)
			}
			previous = argument
		}
	}
	return hosts
}

// Dials reports whether the workload's pod template has the DNS name of a Service in its namespace, or of a pod behind that.
func (w *Workload) Dials(service *corev1.Service) bool {
	isService := func(host string) bool {
		name, rest, _ := strings.Cut(host, ".")
		namespace, _, _ := strings.Cut(rest, ".")
		return name == service.Name && (namespace == "" || namespace == service.Namespace)
	}
	return slices.ContainsFunc(w.Hosts, func(host string) bool {
		_, afterPod, _ := strings.Cut(host, ".")
		return isService(host) || isService(afterPod)
	})
}
