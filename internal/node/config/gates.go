package config

import (
	"fmt"
	"maps"
	"slices"
)

// resolveGates acts on those of kube-proxy's feature gates that change what it serves. Each is on unless it
// is turned off. The flag goes before the file and is not replaced by it, as ignoring it could open a hole.
func (r *resolver) resolveGates() {
	p := r.Effective
	s := &r.Settings
	if p.FeatureGates == nil && len(r.gates) > 0 {
		p.FeatureGates = map[string]bool{}
	}
	maps.Copy(p.FeatureGates, r.gates)
	turnsOff := map[string]*bool{
		"AllowServiceExternalIPs":             &s.NoExternalIPs,
		"KubeProxyNFTablesLocalhostNodePorts": &s.NoLoopbackRelay,
		"MultiCIDRServiceAllocator":           &s.NoServiceCIDRs,
		"PreferSameTrafficDistribution":       &s.NoNodeHints,
	}
	for _, name := range slices.Sorted(maps.Keys(p.FeatureGates)) {
		off, known := turnsOff[name]
		if !known {
			r.Warnings = append(r.Warnings, fmt.Sprintf("the feature gate %.100q means nothing to wakeproxy, and is ignored", name))
			continue
		}
		*off = !p.FeatureGates[name]
	}
}
