package group

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/rules"
)

// NodeSettings returns the annotations that tell the nodes what they may not read themselves: a Service's defaults,
// and how to hold and release its connections. An empty value removes an annotation.
func (n *Namespace) NodeSettings(s *Service) map[string]string {
	return map[string]string{
		annotation.Inherited:       s.inherited.Encode(),
		annotation.HoldChosen:      n.holdToChoose(s),
		annotation.ReadinessProbes: n.probesToPublish(s),
	}
}

// holdToChoose returns the value that hold-chosen should have, or "" for none. A relay comes from the node.
// That takes it past a NetworkPolicy, and a database, as StatefulSets mostly are, admits clients by address.
// In a unit, the connections that its pods open as they wake would look like use for as long as they last.
func (n *Namespace) holdToChoose(s *Service) string {
	if !s.Policy.Holds() || s.Policy.OwnerChoseHold {
		return ""
	}
	suitsPackets := s.InUnit() || slices.ContainsFunc(s.Uses, func(r workload.Ref) bool { return r.Kind == workload.StatefulSet })
	if suitsPackets && !s.wantsRelay() || n.mayBeGuarded(s) {
		return rules.Packet.String()
	}
	return rules.Relay.String()
}

// wantsRelay reports whether the nodes are to answer HTTP for a Service. A default asks that only of one with a
// port that is plainly for HTTP, and not of the database beside it.
func (s *Service) wantsRelay() bool {
	if !s.Policy.AnswersHTTP() {
		return false
	}
	return s.ownPolicy.AnswersHTTP() || slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool {
		forHTTP := p.Port == 80 || p.Name == "http" || strings.HasPrefix(p.Name, "http-") || ptr.Deref(p.AppProtocol, "") == "http"
		return forHTTP && !s.Policy.Ignores(p)
	})
}

// LacksRelay says why the nodes cannot answer HTTP for a Service that wants them to, or returns nil.
func (n *Namespace) LacksRelay(s *Service) error {
	const loss = "so it gets no waiting page, and its probes count as use and wake it"
	switch {
	case !s.Policy.Holds() || !s.wantsRelay():
	case s.Policy.OwnerChoseHold && s.Policy.Hold == rules.Packet:
		return fmt.Errorf("its annotation %s has it held as packets, %s", annotation.Hold, loss)
	case !s.Policy.OwnerChoseHold && n.mayBeGuarded(s):
		return fmt.Errorf("it is held as packets because a relay would bypass a NetworkPolicy, %s", loss)
	}
	return nil
}

// probesToPublish returns the value that readiness-probes should have. Agents may not read workloads, and so
// cannot tell whose pod an endpoint is: each must pass the probes of all.
func (n *Namespace) probesToPublish(s *Service) string {
	if !s.Policy.ReleaseOnProbe || !s.Policy.Holds() {
		return ""
	}
	var all []annotation.Probe
	for _, r := range s.Uses {
		w := n.Workloads[r]
		if w == nil || len(s.Spec.Selector) > 0 && !w.SelectedBy(s.Spec.Selector) {
			continue
		}
		for _, probe := range w.Probes {
			if !slices.ContainsFunc(all, func(other annotation.Probe) bool { return reflect.DeepEqual(other, probe) }) {
				all = append(all, probe)
			}
		}
	}
	return annotation.EncodeProbes(all)
}
