package plan

import (
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// maxIgnoredPods bounds the addresses that one item of ignore-sources stands for. Each is a rule of each held port.
const maxIgnoredPods = 2_000

// ignoredPods follows the pods that Services ignore by name.
type ignoredPods struct {
	entries map[rules.Name]*entry
	// groups has each Service that some Service ignores. A name with only a namespace stands for all of those there.
	groups map[rules.Name]*podGroup
}

type podGroup struct {
	ignoredBy map[*entry]struct{}
	// addresses is nil until it is needed, and after each change.
	addresses []netip.Prefix
}

func (e *entry) ignoredGroups() []rules.Name {
	switch {
	case e.service == nil:
		return nil
	case e.service.policy.PodList != "":
		return append(slices.Clip(e.service.policy.IgnorePods), e.podList())
	}
	return e.service.policy.IgnorePods
}

func (x ignoredPods) add(e *entry) {
	for _, name := range e.ignoredGroups() {
		if x.groups[name] == nil {
			x.groups[name] = &podGroup{ignoredBy: map[*entry]struct{}{}}
		}
		x.groups[name].ignoredBy[e] = struct{}{}
	}
}

func (x ignoredPods) remove(e *entry) {
	for _, name := range e.ignoredGroups() {
		if g := x.groups[name]; g != nil {
			delete(g.ignoredBy, e)
			if len(g.ignoredBy) == 0 {
				delete(x.groups, name)
			}
		}
	}
}

// changed marks those that ignore a Service whose slices have changed.
func (x ignoredPods) changed(service rules.Name, mark func(*entry)) {
	for _, name := range []rules.Name{service, {Namespace: service.Namespace}} {
		if g := x.groups[name]; g != nil {
			g.addresses = nil
			for e := range g.ignoredBy {
				mark(e)
			}
		}
	}
}

// forgetAddresses is for when the node's own have changed.
func (x ignoredPods) forgetAddresses() {
	for _, g := range x.groups {
		g.addresses = nil
	}
}

func (x ignoredPods) addresses(name rules.Name, here *place) []netip.Prefix {
	g := x.groups[name]
	if g.addresses != nil {
		return g.addresses
	}
	g.addresses = []netip.Prefix{}
	if name.Name != "" {
		g.addresses = tidy(x.entries[name].appendPods(g.addresses, here))
		return g.addresses
	}
	for other, e := range x.entries {
		if other.Namespace == name.Namespace && !annotation.IsPodList(other.Name) {
			g.addresses = e.appendPods(g.addresses, here)
		}
	}
	g.addresses = tidy(g.addresses)
	return g.addresses
}

// appendPods adds nothing for a Service on the host's network, as a node exporter's. A node's address is also
// that of every client which it masquerades.
func (e *entry) appendPods(to []netip.Prefix, here *place) []netip.Prefix {
	if e == nil {
		return to
	}
	before := len(to)
	for _, s := range e.slices {
		for _, pod := range s.endpoints {
			if here.isNode(pod.ip) {
				return to[:before]
			}
			to = append(to, netip.PrefixFrom(pod.ip, pod.ip.BitLen()))
		}
	}
	return to
}

// decideIgnored says whose connections are not use, and whose are not held.
func (d *draft) decideIgnored() {
	sleep := d.out.Sleep
	policy := d.entry.service.policy
	for _, name := range policy.IgnorePods {
		pods := d.ignored.addresses(name, d.place)
		if len(pods) > maxIgnoredPods {
			d.problem("InvalidAnnotation", "an item of %s stands for more than %d addresses in namespace %s, so none of them is ignored",
				annotation.IgnoreSources, maxIgnoredPods, name.Namespace)
			continue
		}
		sleep.Watch.IgnoredSources = slices.Concat(sleep.Watch.IgnoredSources, pods)
	}
	d.notHeld = sleep.Watch.IgnoredSources
	if policy.PodList == "" {
		return
	}
	sleep.Watch.IgnoredSources = slices.Concat(sleep.Watch.IgnoredSources, d.ignored.addresses(d.entry.podList(), d.place))
	// A unit's own pods must not wake it. But while it wakes, the first that are up wait for the others.
	waking := d.out.asleep && (!policy.State.Idled() || policy.State.Phase == annotation.Waking)
	if !waking {
		d.notHeld = sleep.Watch.IgnoredSources
	}
	d.watchHeadless()
}

func (s *Service) ignores(port string) bool { return slices.Contains(s.ignoredPorts, port) }
