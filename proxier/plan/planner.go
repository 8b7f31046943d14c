package plan

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Planner keeps the objects and each Service's plan, and plans again only what has changed. It is for one goroutine at a time.
type Planner struct {
	settings     *Settings
	node         *Node
	serviceCIDRs map[rules.Name]*ServiceCIDR
	place        *place

	entries     map[rules.Name]*entry
	sliceOwners map[rules.Name]*entry
	claims      claims
	ignored     ignoredPods
	// dirty has the entries that are to be planned again, each once.
	dirty   []*entry
	scratch scratch
	// alarms has the time at which each Service's next timer ends.
	alarms map[*entry]time.Time
	// withRules counts the plans that have any.
	withRules int
	// podSetChanges are those of the last call to Plan.
	podSetChanges []rules.PodSetChange
}

// An entry is one Service's objects. A slice may come before its Service and outlast it.
type entry struct {
	name rules.Name
	// service is what this node serves of given.
	given, service *Service
	slices         []namedSlice // sorted
	order          *order
	plan           *Plan
	wakeTimers     *wakeTimers
	// missing says since when each of the plan's Present has been in no slice.
	missing map[netip.Addr]time.Time
	dirty   bool
}

type namedSlice struct {
	name string
	*Slice
}

// New returns a Planner with no objects, which plans for a back end that has some abilities.
func New(settings Settings, can rules.Abilities) *Planner {
	entries := map[rules.Name]*entry{}
	return &Planner{
		settings: &settings, place: newPlace(&settings, can, nil, nil),
		serviceCIDRs: map[rules.Name]*ServiceCIDR{}, entries: entries, sliceOwners: map[rules.Name]*entry{},
		ignored: newIgnoredPods(entries),
		claims:  newClaims(), alarms: map[*entry]time.Time{},
	}
}

func (p *Planner) mark(e *entry) {
	if !e.dirty {
		e.dirty = true
		p.dirty = append(p.dirty, e)
	}
}

func (p *Planner) touch(name rules.Name) *entry {
	e := p.entries[name]
	if e == nil {
		e = &entry{name: name}
		p.entries[name] = e
	}
	p.mark(e)
	return e
}

// Apply takes in changed objects, and reports whether the result of NodeRules has changed.
func (p *Planner) Apply(u Update) (nodeRulesChanged bool) {
	if len(p.entries) == 0 {
		p.makeRoom(u)
	}
	for name, s := range u.Services {
		if e := p.entries[name]; e != nil && s != nil && reflect.DeepEqual(e.given, s) {
			continue // as when only a label has changed
		}
		p.setService(p.touch(name), s)
	}
	for name, s := range u.Slices {
		p.setSlice(name, s)
	}
	if len(u.Nodes)+len(u.ServiceCIDRs) == 0 {
		return false
	}
	for _, n := range u.Nodes {
		p.node = n
	}
	for name, c := range u.ServiceCIDRs {
		p.serviceCIDRs[name] = c
		if c == nil {
			delete(p.serviceCIDRs, name)
		}
	}
	return p.findPlace()
}

// makeRoom spares the maps from growing step by step while the initial state comes in.
func (p *Planner) makeRoom(u Update) {
	p.entries = make(map[rules.Name]*entry, len(u.Services))
	p.ignored.entries = p.entries
	p.sliceOwners = make(map[rules.Name]*entry, len(u.Slices))
	p.claims.winners = make(map[rules.Address]*entry, len(u.Services))
}

func (p *Planner) setService(e *entry, s *Service) {
	p.claims.remove(e, p.mark)
	p.ignored.remove(e)
	e.given = s
	e.service = p.served(s)
	p.ignored.add(e)
	p.claims.add(e, p.mark)
}

// SetSettings replaces all but the facts about the host, and reports whether the result of NodeRules has changed.
func (p *Planner) SetSettings(s Settings) (nodeRulesChanged bool) {
	s.Host = p.settings.Host
	p.settings = &s
	for _, e := range p.entries {
		p.setService(e, e.given)
	}
	return p.findPlace()
}

func (p *Planner) findPlace() (nodeRulesChanged bool) {
	old := p.place
	p.place = newPlace(p.settings, old.can, p.node, p.serviceCIDRs)
	if !reflect.DeepEqual(old, p.place) {
		p.ignored.nodeChanged()
		for _, e := range p.entries {
			p.mark(e)
		}
	}
	return !reflect.DeepEqual(old.node, p.place.node)
}

// served returns what this node serves of a Service, which is nil if nothing.
func (p *Planner) served(s *Service) *Service {
	if s == nil || !p.isOurs(s) {
		return nil
	}
	if !p.settings.NoExternalIPs || len(s.external) == 0 {
		return s
	}
	rest := *s
	rest.external = nil
	rest.externalRemoved = true
	return &rest
}

func (p *Planner) isOurs(s *Service) bool {
	if s.proxyName == nil {
		return p.settings.ProxyName == ""
	}
	return p.settings.ProxyName != "" && *s.proxyName == p.settings.ProxyName
}

func (p *Planner) setSlice(name rules.Name, s *Slice) {
	find := func(e *entry) int {
		at, _ := slices.BinarySearchFunc(e.slices, name.Name, func(s namedSlice, name string) int { return strings.Compare(s.name, name) })
		return at
	}
	if e := p.sliceOwners[name]; e != nil {
		at := find(e)
		if s != nil && s.plansLike(e.slices[at].Slice) {
			return
		}
		e.slices = slices.Delete(e.slices, at, at+1)
		delete(p.sliceOwners, name)
		p.mark(e)
		p.ignored.slicesChanged(e)
	}
	if s != nil {
		e := p.touch(rules.Name{Namespace: name.Namespace, Name: s.service})
		e.slices = slices.Insert(e.slices, find(e), namedSlice{name.Name, s})
		p.sliceOwners[name] = e
		p.ignored.slicesChanged(e)
	}
}

// Plan plans the Services whose objects changed or whose timer ended, and returns the changes.
func (p *Planner) Plan(now time.Time) []Change {
	for e, at := range p.alarms {
		if !now.Before(at) {
			p.mark(e)
		}
	}
	p.ignored.refresh(p.place, p.mark)
	changes := make([]Change, 0, len(p.dirty))
	for _, e := range p.dirty {
		e.dirty = false
		c := Change{Name: e.name, Old: e.plan}
		delete(p.alarms, e)
		if e.service == nil {
			e.wakeTimers = nil
			e.missing = nil
			e.order = nil
			if len(e.slices) == 0 {
				delete(p.entries, e.name)
			}
		} else {
			d := draft{place: p.place, claims: p.claims, ignored: p.ignored, scratch: &p.scratch, entry: e, Clock: clock.Clock{Now: now}}
			c.New = d.make()
			if !d.Again.IsZero() {
				p.alarms[e] = d.Again
			}
		}
		e.plan = c.New
		if c.Old.Rules() != nil {
			p.withRules--
		}
		if c.New.Rules() != nil {
			p.withRules++
		}
		p.ignored.count(c.Old.Rules(), -1)
		p.ignored.count(c.New.Rules(), 1)
		if c.Old != nil || c.New != nil {
			changes = append(changes, c)
		}
	}
	p.dirty = nil
	p.podSetChanges = p.ignored.settle()
	return changes
}

// PodSetChanges returns how the last call to Plan changed the PodSets that the rules name.
func (p *Planner) PodSetChanges() []rules.PodSetChange { return p.podSetChanges }

// NextAlarm returns when Plan must next be called even if nothing changes, or zero.
func (p *Planner) NextAlarm() (next time.Time) {
	for _, at := range p.alarms {
		if next.IsZero() || at.Before(next) {
			next = at
		}
	}
	return next
}

// Node returns this node's object, or nil.
func (p *Planner) Node() *Node { return p.node }

// Awaited says what the Node lacks that planning would do better with, and whether it is needed.
func (p *Planner) Awaited() (what string, needed bool) {
	switch {
	case p.settings.Detect == ByNodeCIDR && (p.node == nil || p.node.podCIDRs == (Node{}).podCIDRs):
		return "the Node's pod CIDR", true
	case p.node == nil:
		return "the Node", false
	case p.place.ips == (Node{}).ips:
		return "the Node's address", false
	}
	return "", false
}

// NodeRules returns the rules that belong to no Service.
func (p *Planner) NodeRules() rules.Node { return p.place.node }

// Plans returns every Service's plan as of the last call to Plan, in no order.
func (p *Planner) Plans() []*Plan {
	plans := make([]*Plan, 0, len(p.entries))
	for _, e := range p.entries {
		if e.plan != nil {
			plans = append(plans, e.plan)
		}
	}
	return plans
}

// Rules returns the complete rule set as of the last call to Plan.
func (p *Planner) Rules() *rules.Set {
	set := &rules.Set{Node: p.place.node, Services: make(map[rules.Name]*rules.Service, len(p.entries)), PodSets: maps.Clone(p.ignored.inRules)}
	for _, plan := range p.Plans() {
		if s := plan.Rules(); s != nil {
			set.Services[plan.Name] = s
		}
	}
	return set
}

// Empty reports whether the node is to have no rules at all. It costs less than asking the result of Rules.
func (p *Planner) Empty() bool { return p.place.node.BeforeKubeProxy && p.withRules == 0 }
