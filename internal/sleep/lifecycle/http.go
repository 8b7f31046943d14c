package lifecycle

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// wantsRelay reports whether the nodes are to answer HTTP for a Service. A default asks that only of one with a
// port that is plainly for HTTP, and not of the database beside it.
func (s *service) wantsRelay() bool {
	if !s.policy.AnswersHTTP() {
		return false
	}
	return s.ownPolicy.AnswersHTTP() || slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool {
		forHTTP := p.Port == 80 || p.Name == "http" || strings.HasPrefix(p.Name, "http-") || ptr.Deref(p.AppProtocol, "") == "http"
		return forHTTP && !s.policy.Ignores(p)
	})
}

// lacksRelay says why the nodes cannot answer HTTP for a Service that wants them to, or returns nil.
func (v *view) lacksRelay(s *service) error {
	const loss = "so it gets no waiting page, and its probes count as use and wake it"
	switch {
	case !s.policy.Holds() || !s.wantsRelay():
	case s.policy.OwnerChoseHold && s.policy.Hold == rules.Packet:
		return fmt.Errorf("its annotation %s has it held as packets, %s", annotation.Hold, loss)
	case !s.policy.OwnerChoseHold && v.mayBeGuarded(s):
		return fmt.Errorf("it is held as packets because a relay would bypass a NetworkPolicy, %s", loss)
	}
	return nil
}

// withFailure adds to a transition whether the nodes must tell probes that a Service is not well.
func (s *service) withFailure(t transition) transition {
	idledAt, changes := t[annotation.IdledAt]
	staysAwake := changes && idledAt == "" || !changes && !s.stored.Idled()
	switch {
	case !s.policy.AnswersHTTP() || !s.policy.Holds() || s.ready && staysAwake:
		t[annotation.WakeFailed] = ""
	case s.memory.unwell:
		t[annotation.WakeFailed] = "true"
	}
	return t
}
