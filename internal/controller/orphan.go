package controller

import (
	"context"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"
)

// restoreOrphans scales up the sleeping workloads that nothing could wake any more, because their
// Service was deleted, or replaced by one with neither its state nor its opt-in.
func (p *pass) restoreOrphans(ctx context.Context) {
	for r, replicas := range p.scaledDown {
		if slices.ContainsFunc(p.users[r], func(s *service) bool { return s.policy.Holds() }) {
			if w := p.workloads[r]; w == nil || w.replicas > 0 {
				delete(p.scaledDown, r)
			}
			continue
		}
		changed, err := p.scaler.raise(ctx, p.name, goal{r, replicas}, p.workloads[r])
		if err != nil && !apierrors.IsNotFound(err) {
			p.errors = append(p.errors, err)
			continue
		}
		if delete(p.scaledDown, r); changed {
			klog.InfoS("Restored a workload whose Service has gone or opted out", "namespace", p.name, "workload", r, "replicas", replicas)
		}
	}
	for _, s := range p.services {
		if s.policy.State.Own {
			goals, _ := p.goals(s)
			for _, g := range goals {
				p.scaledDown[g.ref] = g.replicas
			}
		}
	}
}
