package annotation

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A source is one item of ignore-sources: either addresses or pods.
type source struct {
	addresses netip.Prefix
	pods      rules.Name
}

// setIgnoredSources sorts the items, and keeps one of each.
func (p *Policy) setIgnoredSources(value string) error {
	sources, err := list(strings.ToLower(value), parseSource)
	for _, s := range sources {
		if s.addresses.IsValid() {
			p.Ignore = append(p.Ignore, s.addresses)
		} else {
			p.IgnorePods = append(p.IgnorePods, s.pods)
		}
	}
	slices.SortFunc(p.Ignore, netip.Prefix.Compare)
	slices.SortFunc(p.IgnorePods, rules.Name.Compare)
	p.Ignore = slices.Compact(p.Ignore)
	p.IgnorePods = slices.Compact(p.IgnorePods)
	return err
}

func parseSource(text string) (source, error) {
	if ip, err := netip.ParseAddr(text); err == nil {
		addresses, err := ip.Prefix(ip.BitLen())
		return source{addresses: addresses}, err
	}
	if addresses, err := netip.ParsePrefix(text); err == nil {
		return source{addresses: addresses.Masked()}, nil
	}
	switch parts := strings.Split(text, "/"); {
	case len(parts) == 2 && is(parts[0], "namespace", "ns") && isLabel(parts[1]):
		return source{pods: rules.Name{Namespace: parts[1]}}, nil
	case len(parts) == 3 && is(parts[0], "service", "svc") && isLabel(parts[1]) && isLabel(parts[2]):
		return source{pods: rules.Name{Namespace: parts[1], Name: parts[2]}}, nil
	}
	return source{}, fmt.Errorf("%.80q is not a CIDR, an IP address, service/NAMESPACE/NAME or namespace/NAME", text)
}

// A portChoice is the value of ignore-ports. Its zero value stands for the ports that are named for metrics.
type portChoice struct {
	given   bool
	names   []string
	numbers []int32
}

func parsePortChoice(value string) (portChoice, error) {
	choice := portChoice{given: true}
	if is(value, "none") {
		return choice, nil
	}
	items, err := list(strings.ToLower(value), func(text string) (string, error) {
		if !isLabel(text) {
			return "", fmt.Errorf("%.80q is not the name or the number of a port", text)
		}
		return text, nil
	})
	if err != nil {
		return portChoice{}, err
	}
	for _, item := range items {
		choice.names = append(choice.names, item)
		if number, err := strconv.ParseUint(item, 10, 16); err == nil {
			choice.numbers = append(choice.numbers, int32(number))
		}
	}
	return choice, nil
}

// namedForMetrics accepts a name only if every word of it fits. One such as otlp-metrics takes metrics in,
// which is real work.
func namedForMetrics(name string) (plainly bool) {
	for word := range strings.SplitSeq(name, "-") {
		switch word {
		case "metrics", "metric", "prometheus", "prom", "exporter":
			plainly = true
		case "http", "https", "tcp", "jmx":
		default:
			return false
		}
	}
	return plainly
}

// Ignores reports whether ignore-ports, or its default, has a port.
func (p *Policy) Ignores(port corev1.ServicePort) bool {
	if !p.ignorePorts.given {
		return namedForMetrics(port.Name)
	}
	return slices.Contains(p.ignorePorts.names, port.Name) || slices.Contains(p.ignorePorts.numbers, port.Port)
}

// UnmatchedPort returns an item of ignore-ports that is neither the name nor the number of one of some ports, or "".
func (p *Policy) UnmatchedPort(ports []corev1.ServicePort) string {
	for _, item := range p.ignorePorts.names {
		if !slices.ContainsFunc(ports, func(port corev1.ServicePort) bool { return port.Name == item || strconv.Itoa(int(port.Port)) == item }) {
			return item
		}
	}
	return ""
}

// IgnoredPorts returns the names of those of a Service's ports that are neither use nor a reason to wake.
func (p *Policy) IgnoredPorts(ports []corev1.ServicePort) (names []string) {
	if !p.Holds() && !p.Observe {
		return nil
	}
	for _, port := range ports {
		if p.Ignores(port) {
			names = append(names, port.Name)
		}
	}
	if len(names) == len(ports) && !p.ignorePorts.given {
		return nil // then they are what the Service is for
	}
	return names
}
