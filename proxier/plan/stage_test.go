package plan

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A wake ends at the first family's endpoint, and the other's slice can come a moment later.
func TestProbesStayGreenInAFamilyThatIsLate(t *testing.T) {
	p := planner(func(s *Settings, _ *rules.Abilities) { s.Host.IPs[rules.IPv6] = rules.IPv6.Localhost() })
	dualStack := func(s *corev1.Service) { s.Spec.ClusterIPs = []string{"10.96.0.10", "fd00::10"} }
	annotations := map[string]string{annotation.Unidle: "true", annotation.HoldChosen: "relay", annotation.ProbePaths: "/healthz", annotation.IdledAt: "2001-09-09T01:46:40Z"}
	p.Apply(objects(annotations, "", dualStack))
	p.Plan(start)
	delete(annotations, annotation.IdledAt)
	p.Apply(objects(annotations, "node1", dualStack))
	for _, step := range []struct {
		after time.Duration
		want  plainhttp.Stage
	}{{0, plainhttp.Warming}, {5 * time.Minute, plainhttp.Unavailable}} {
		p.Plan(start.Add(step.after))
		if got := p.Plans()[0].Sleep.HTTP.Stage; got != step.want {
			t.Errorf("after %v the stage is %v, want %v", step.after, got, step.want)
		}
	}
}
