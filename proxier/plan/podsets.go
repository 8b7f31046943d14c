package plan

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/rules"
)

// ignoredPods follows the pods that Services ignore by name. It lists each name's pods once, however many Services
// ignore them, and a pod that comes or goes has none of those Services planned again.
type ignoredPods struct {
	entries map[rules.Name]*entry
	// withPods has the Services of each namespace that have a slice.
	withPods map[string]map[*entry]struct{}
	// groups has each name that some Service ignores, and stale those whose pods are to be listed again.
	groups map[rules.Name]*podGroup
	stale  map[rules.Name]struct{}
	// inRules has the PodSets that the plans' rules name, and unsettled the names for which that may be out of date.
	inRules   map[rules.Name]*rules.PodSet
	unsettled map[rules.Name]struct{}
	// ports counts the ports whose rules have each name.
	ports map[rules.Name]int
}

// A podGroup is the pods that one name stands for.
type podGroup struct {
	ignoredBy map[*entry]struct{}
	// set and watched have the same addresses: for the rules, and for the watch for use.
	set     *rules.PodSet
	watched watched.Pods
	// tooLarge and headless are all that a plan reads of the pods. A group that is too large has no addresses.
	tooLarge bool
	headless watched.Service
}

func newIgnoredPods(entries map[rules.Name]*entry) ignoredPods {
	return ignoredPods{
		entries: entries, withPods: map[string]map[*entry]struct{}{}, groups: map[rules.Name]*podGroup{}, stale: map[rules.Name]struct{}{},
		inRules: map[rules.Name]*rules.PodSet{}, unsettled: map[rules.Name]struct{}{}, ports: map[rules.Name]int{},
	}
}

func (x ignoredPods) add(e *entry) {
	for _, name := range e.ignoredGroups() {
		if x.groups[name] == nil {
			x.groups[name] = &podGroup{ignoredBy: map[*entry]struct{}{}, set: &rules.PodSet{Name: name}}
			x.stale[name] = struct{}{}
		}
		x.groups[name].ignoredBy[e] = struct{}{}
	}
}

// remove leaves it to refresh to forget a group, as most often the Service is added again.
func (x ignoredPods) remove(e *entry) {
	for _, name := range e.ignoredGroups() {
		g := x.groups[name]
		delete(g.ignoredBy, e)
		if len(g.ignoredBy) == 0 {
			x.stale[name] = struct{}{}
		}
	}
}

func (x ignoredPods) slicesChanged(e *entry) {
	x.markStale(e.name)
	if annotation.IsPodList(e.name.Name) {
		return
	}
	namespace := e.name.Namespace
	x.markStale(rules.Name{Namespace: namespace})
	if x.withPods[namespace] == nil {
		x.withPods[namespace] = map[*entry]struct{}{}
	}
	x.withPods[namespace][e] = struct{}{}
	if len(e.slices) == 0 {
		delete(x.withPods[namespace], e)
	}
	if len(x.withPods[namespace]) == 0 {
		delete(x.withPods, namespace)
	}
}

func (x ignoredPods) markStale(name rules.Name) {
	if x.groups[name] != nil {
		x.stale[name] = struct{}{}
	}
}

// nodeChanged is for when the node's name or addresses may have.
func (x ignoredPods) nodeChanged() {
	for name := range x.groups {
		x.stale[name] = struct{}{}
	}
}

// refresh lists the pods of the stale groups, and marks the Services whose plans that changes.
func (x ignoredPods) refresh(here *place, mark func(*entry)) {
	for name := range x.stale {
		g := x.groups[name]
		if len(g.ignoredBy) == 0 {
			delete(x.groups, name)
			continue
		}
		ips, tooLarge := x.list(name, here)
		if !slices.Equal(ips, g.set.IPs) {
			g.set = &rules.PodSet{Name: name, IPs: ips}
			g.watched.Set(ips)
			x.unsettled[name] = struct{}{}
		}
		headless := x.headless(name, here)
		if tooLarge != g.tooLarge || !reflect.DeepEqual(headless, g.headless) {
			g.tooLarge = tooLarge
			g.headless = headless
			for e := range g.ignoredBy {
				mark(e)
			}
		}
	}
	clear(x.stale)
}

// list returns the addresses that a name stands for, sorted.
func (x ignoredPods) list(name rules.Name, here *place) (ips []netip.Addr, tooLarge bool) {
	services := x.withPods[name.Namespace]
	if name.Name != "" {
		services = map[*entry]struct{}{x.entries[name]: {}}
	}
	found := map[netip.Addr]struct{}{}
	for e := range services {
		// A node's address is also that of every client which it masquerades. So a Service on the host's network, as a node exporter's, adds nothing.
		if e == nil || e.hasEndpoint(func(pod endpoint) bool { return here.isNode(pod.ip) }) {
			continue
		}
		for _, s := range e.slices {
			for _, pod := range s.endpoints {
				found[pod.ip] = struct{}{}
			}
			if len(found) > maxIgnoredPods {
				return nil, true
			}
		}
	}
	return slices.SortedFunc(maps.Keys(found), netip.Addr.Compare), false
}

// headless returns what watchHeadless takes from a list of pods, which is the same for each member of that group.
func (x ignoredPods) headless(name rules.Name, here *place) watched.Service {
	var sleep Sleep
	if annotation.IsPodList(name.Name) {
		for member := range x.groups[name].ignoredBy {
			d := draft{place: here, ignored: x, entry: member, out: &Plan{Sleep: &sleep}}
			d.watchHeadless()
			break
		}
	}
	return sleep.Watch
}

// count notes that a Service's rules, which may be nil, have come or gone.
func (x ignoredPods) count(s *rules.Service, delta int) {
	if s == nil {
		return
	}
	for i := range s.Ports {
		for _, name := range s.Ports[i].IgnorePods {
			x.ports[name] += delta
			x.unsettled[name] = struct{}{}
		}
	}
}

// settle brings inRules up to date, and returns the changes.
func (x ignoredPods) settle() (changes []rules.PodSetChange) {
	for name := range x.unsettled {
		c := rules.PodSetChange{Old: x.inRules[name]}
		if x.ports[name] > 0 {
			c.New = x.groups[name].set
			x.inRules[name] = c.New
		} else {
			delete(x.inRules, name)
			delete(x.ports, name)
		}
		if c.Old != c.New {
			changes = append(changes, c)
		}
	}
	clear(x.unsettled)
	return changes
}
