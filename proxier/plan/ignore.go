package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// With iptables, the kernel walks a PodSet's chain for each address that leads to it, at every commit.
const (
	maxIgnoredPods = 2_000 // the addresses that one name stands for
	maxPodLookups  = 5_000 // ports × addresses × names
)

// ignoredGroups returns the names of the pods that a Service ignores, each once.
func (e *entry) ignoredGroups() []rules.Name {
	switch {
	case e.service == nil:
		return nil
	case e.service.policy.PodList != "":
		return append(slices.Clip(e.service.policy.IgnorePods), e.podList())
	}
	return e.service.policy.IgnorePods
}

// decideIgnored says which pods' connections are not use, and which are not held.
func (d *draft) decideIgnored() {
	policy := d.entry.service.policy
	names := slices.DeleteFunc(slices.Clone(d.entry.ignoredGroups()), d.isIgnoredWithNamespace)
	if len(names)*d.entry.service.addressCount() > maxPodLookups {
		d.problem("InvalidAnnotation", "its ports times its addresses times the groups of pods that it ignores exceed %d, so no pod is ignored by name; name fewer in %s",
			maxPodLookups, annotation.IgnoreSources)
		names = nil
	}
	// A group's own pods must not wake it. But while it wakes, the first that are up wait for the others.
	waking := d.out.asleep && (!policy.State.Idled() || policy.State.Phase == annotation.Waking)
	watch := &d.out.Sleep.Watch
	for _, name := range names {
		g := d.ignored.groups[name]
		if g.tooLarge {
			d.problem("InvalidAnnotation", "%s have more than %d addresses, so none of them is ignored; give their range in %s",
				describePods(name), maxIgnoredPods, annotation.IgnoreSources)
		}
		watch.IgnoredPods = append(watch.IgnoredPods, &g.watched)
		if !waking || !annotation.IsPodList(name.Name) {
			d.notHeld = append(d.notHeld, name)
		}
	}
	if policy.PodList != "" {
		d.watchHeadless()
	}
}

// isIgnoredWithNamespace reports whether the pods of another Service are ignored anyway, with all of their namespace's.
func (d *draft) isIgnoredWithNamespace(name rules.Name) bool {
	if name.Name == "" || annotation.IsPodList(name.Name) {
		return false
	}
	namespace := d.ignored.groups[rules.Name{Namespace: name.Namespace}]
	if namespace == nil || namespace.tooLarge {
		return false
	}
	_, ignored := namespace.ignoredBy[d.entry]
	return ignored
}

// ignores reports whether a port that is held lets a client by.
func (p *Planner) ignores(port *rules.Port, client netip.Addr) bool {
	return rules.Contains(port.Ignore, client) ||
		slices.ContainsFunc(port.IgnorePods, func(name rules.Name) bool { return rules.Has(p.ignored.inRules[name].IPs, client) })
}

func describePods(name rules.Name) string {
	switch {
	case name.Name == "":
		return "the pods of namespace/" + name.Namespace
	case annotation.IsPodList(name.Name):
		return "the pods that sleep with the Service"
	}
	return fmt.Sprintf("the pods of service/%s", name)
}

func (s *Service) ignores(port string) bool { return slices.Contains(s.ignoredPorts, port) }
