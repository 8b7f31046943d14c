package group

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// probesToPublish returns the value that readiness-probes should have.
func (n *Namespace) probesToPublish(s *Service) string {
	probes, err := n.probesOf(s)
	if err != nil {
		return annotation.WaitForKubelet
	}
	return annotation.EncodeProbes(probes)
}

// CannotProbe says why the nodes wait for kubelet although a Service has release: probe, or returns nil.
func (n *Namespace) CannotProbe(s *Service) error {
	if _, err := n.probesOf(s); err != nil {
		return fmt.Errorf("its connections wait for a ready pod in spite of %s: probe, because %w", annotation.Release, err)
	}
	return nil
}

// probesOf returns the probes that the nodes are to make, and fails if those would not show that a pod is ready.
// Agents may not read workloads, and so cannot tell whose pod an endpoint is: each must pass the probes of all.
func (n *Namespace) probesOf(s *Service) (all []annotation.Probe, err error) {
	if !s.Policy.AsksForProbing || !s.Policy.Holds() {
		return nil, nil
	}
	templates, err := n.templatesOf(s)
	for _, w := range templates {
		if w.NeedsKubelet != nil {
			return nil, fmt.Errorf("%s has %w", w.Ref(), w.NeedsKubelet)
		}
		// A mesh accepts connections for a program that does not listen yet, and a sidecar has probes of its own.
		if name := n.meshOf(w); name != "" {
			return nil, fmt.Errorf("%s is behind %s", w.Ref(), name)
		}
		for _, probe := range w.Probes {
			if !slices.ContainsFunc(all, func(other annotation.Probe) bool { return reflect.DeepEqual(other, probe) }) {
				all = append(all, probe)
			}
		}
	}
	if len(all) > annotation.MaxListLength {
		return nil, fmt.Errorf("its pods have more than %d probes", annotation.MaxListLength)
	}
	return all, err
}
