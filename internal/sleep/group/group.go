// Package group works out which Services and workloads sleep together, with which settings, and what the nodes
// must be told of them. It does no I/O, and it must not decide when a group sleeps or wakes.
package group

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// A Group is what sleeps and wakes as one: a Service, the Services of one workload or of workloads that a headless Service ties together, or a whole unit.
type Group struct {
	*Namespace
	// Name is that of its record.
	Name string
	// IsUnit is set if it is a whole namespace.
	IsUnit bool
	// WindowsOnly is the Namespace's policy, if the group is a unit with no member. No connection can wake such a unit.
	WindowsOnly *annotation.Policy
	// NoEffect is set if the group has no member, and stands for annotations that do nothing. They are those of
	// Subject or, if that is nil, of the Namespace.
	NoEffect *Refusal
	Subject  *workload.Workload
	// PodList is the name on the slices that list its pods, or "" if the nodes need none.
	PodList string
	// ownsUnitSlices is set if the slices that list a unit's pods exist, and are this group's to keep or to remove.
	ownsUnitSlices bool
	// Members are the Services whose connections keep it awake and wake it, in order of name. A record that has
	// outlasted its Services has none either.
	Members []*Service
	// Bystanders are the other Services of its workloads, such as a headless one. They may keep the group awake,
	// and may be bystanders of other groups too.
	Bystanders []*Service
	// Services has the members, and the bystanders whose annotations this group maintains. No other group has them.
	Services []*Service
	// Sleepers are the workloads that a sleep stops, in order. Unserved are those of them that are no member's.
	Sleepers, Unserved []workload.Ref
	// Jobs are the Jobs, CronJobs and backups that it must be up for.
	Jobs []*workload.Workload
	// Records are the stored records that speak of its Services or its workloads.
	Records []*record.SleepGroup
}

// Resolve splits objects into groups, in order of name. It changes none of the objects.
func Resolve(o Objects, limits workload.Limits) (*Namespace, []*Group) {
	n := newNamespace(o, limits)
	sets := n.tieServices()
	for _, r := range o.Records {
		for ref := range limits.CountsOf(r.Spec.Restore) {
			sets.join(ServiceRef(r.Name), ref)
		}
	}
	bySet := map[workload.Ref]*Group{}
	groupOf := func(name string) *Group {
		set := sets.find(ServiceRef(name))
		bySet[set] = cmp.Or(bySet[set], &Group{Namespace: n})
		return bySet[set]
	}
	for _, s := range n.Services {
		if s.takesPart() {
			groupOf(s.Name).addMember(s)
		}
	}
	for _, r := range n.peers {
		if g := bySet[sets.find(r)]; g != nil && !n.isTarget(r) {
			g.Unserved = append(g.Unserved, r)
		}
	}
	for _, s := range n.Services {
		if s.takesPart() && s.Group.Members[0] == s {
			s.Group.findWorkloads()
			s.Group.findHeadlessClients()
		}
	}
	if len(n.unserved) > 0 && n.goesByWindows {
		if g := groupOf(annotation.UnitName); len(g.Members) == 0 {
			g.IsUnit, g.WindowsOnly = true, n.defaults
			g.findWorkloads()
		}
	}
	for _, s := range n.Services {
		if s.Group == nil && (s.needsGroup() || s.PodsDigest != 0 && n.NeedsPodOwners(s)) { // it cannot sleep, and its owner should learn why
			groupOf(s.Name).addMember(s)
			s.Group.Sleepers = workload.Distinct(slices.Concat(s.Group.Sleepers, s.Targets))
		}
	}
	if why := n.whyDefaultsHaveNoEffect(len(bySet) > 0); why != nil && len(groupOf(annotation.UnitName).Members) == 0 {
		groupOf(annotation.UnitName).NoEffect = why
	}
	for _, w := range n.workloadsInNoGroup(bySet) {
		g := groupOf(noEffectName(w.Ref()))
		g.NoEffect, g.Subject = whyWorkloadHasNoEffect(w), w
	}
	for _, r := range o.Records {
		g := groupOf(r.Name)
		g.Records = append(g.Records, r)
	}
	if len(n.unitSlices()) > 0 {
		groupOf(annotation.UnitName).ownsUnitSlices = true
	}
	for g := range maps.Values(bySet) {
		g.Name = g.chooseName()
	}
	return n, slices.SortedFunc(maps.Values(bySet), func(a, b *Group) int { return strings.Compare(a.Name, b.Name) })
}

// tieServices joins each member with the workloads that it would stop or has stopped, and so with their other members.
func (n *Namespace) tieServices() disjointSets {
	sets := disjointSets{}
	for _, s := range n.Services {
		if !s.takesPart() {
			continue
		}
		for _, r := range slices.Concat(n.withPartners(s.Targets), s.Stopped.Refs()) {
			sets.join(ServiceRef(s.Name), r)
		}
		for _, r := range s.Uses {
			if n.isTarget(r) {
				sets.join(ServiceRef(s.Name), r)
			}
		}
		if s.InUnit() {
			sets.join(ServiceRef(s.Name), UnitRef)
		}
	}
	for _, r := range n.unserved {
		sets.join(UnitRef, r)
	}
	n.tiePeers(sets)
	return sets
}

// isTarget reports whether a Service that takes part would stop a workload.
func (n *Namespace) isTarget(r workload.Ref) bool {
	return slices.ContainsFunc(n.withPartners([]workload.Ref{r}), func(r workload.Ref) bool {
		return slices.ContainsFunc(n.users[r], func(s *Service) bool { return s.takesPart() && slices.Contains(s.Targets, r) })
	})
}

func (g *Group) addMember(s *Service) {
	s.Group, s.member = g, true
	g.Members = append(g.Members, s)
	g.Services = append(g.Services, s)
	g.IsUnit = g.IsUnit || s.InUnit()
}

// findWorkloads finds the bystanders too.
func (g *Group) findWorkloads() {
	if g.IsUnit {
		g.Unserved, g.Jobs, g.PodList = g.unserved, slices.Clip(g.jobs), annotation.UnitName
	}
	g.Unserved = g.WithScalers(g.Unserved)
	g.Sleepers = slices.Clone(g.Unserved)
	for _, s := range g.Members {
		g.Sleepers = append(g.Sleepers, g.WithScalers(g.withPartners(s.Targets))...)
	}
	g.Sleepers = workload.Distinct(g.Sleepers)
	g.findOperatorsJobs()
	seen := map[*Service]bool{}
	for _, r := range g.Sleepers {
		for _, s := range g.users[r] {
			if s.takesPart() || seen[s] {
				continue
			}
			seen[s] = true
			g.Bystanders = append(g.Bystanders, s)
			if s.Group == nil {
				s.Group = g
				g.Services = append(g.Services, s)
			}
		}
	}
}

// findOperatorsJobs finds those that a sleeper's operator runs, such as its backups.
func (g *Group) findOperatorsJobs() {
	for _, w := range g.ordered {
		if !w.IsJob() && w.Schedule == nil || w.Replicas == 0 || w.NeverSleeps {
			continue
		}
		made := w
		if cronJob := g.Workloads[w.Owner]; cronJob != nil && cronJob.Kind == workload.CronJob {
			made = cronJob
		}
		if (g.Sleeps(w.Needs) || made.SpeaksForOwner() && g.Sleeps(g.TopOf(made.Owner))) && !slices.Contains(g.Jobs, w) {
			g.Jobs = append(g.Jobs, w)
		}
	}
}

// chooseName keeps a record's name for as long as it can, and always through a sleep.
func (g *Group) chooseName() string {
	slices.SortStableFunc(g.Records, func(a, b *record.SleepGroup) int { return strings.Compare(a.Name, b.Name) })
	for _, r := range g.Records {
		if len(r.Spec.Restore) > 0 || !r.Spec.IdledAt.IsZero() || len(g.Members) == 0 && !g.IsUnit {
			return r.Name
		}
	}
	if g.Subject != nil {
		return noEffectName(g.Subject.Ref())
	}
	if g.IsUnit || len(g.Members) == 0 {
		return annotation.UnitName
	}
	for _, r := range g.Records {
		if s := g.byName[r.Name]; s != nil && s.Group == g {
			return r.Name
		}
	}
	annotated := slices.IndexFunc(g.Members, func(s *Service) bool { return s.ownPolicy.TakesPart() })
	return g.Members[max(0, annotated)].Name
}

// IsMember reports false for a bystander.
func (g *Group) IsMember(s *Service) bool { return s.Group == g && s.member }

// PausedBy returns a Service that has the group's workloads left as they are, or nil.
func (g *Group) PausedBy() *Service {
	for _, s := range slices.Concat(g.Members, g.Bystanders) {
		if s.Policy.Paused {
			return s
		}
	}
	return nil
}

// KnowsNamespace reports false if the Namespace could not be read.
func (n *Namespace) KnowsNamespace() bool { return n.objects.Settings != nil }

// Policies returns those of the members or, for a unit with none, the Namespace's.
func (g *Group) Policies() (policies []*annotation.Policy) {
	if g.WindowsOnly != nil {
		return []*annotation.Policy{g.WindowsOnly}
	}
	for _, s := range g.Members {
		policies = append(policies, s.Policy)
	}
	return policies
}

// IsOwnersWish reports false if nothing but the chart's defaults has made the group.
func (g *Group) IsOwnersWish() bool { return g.Subject != nil || !g.objects.Settings.Unannotated }

// Sleeps reports whether a sleep of the group stops a workload.
func (g *Group) Sleeps(r workload.Ref) bool {
	_, found := slices.BinarySearchFunc(g.Sleepers, r, workload.CompareRefs)
	return found
}

// disjointSets maps each item towards the one that stands for its set.
type disjointSets map[workload.Ref]workload.Ref

func (d disjointSets) find(r workload.Ref) workload.Ref {
	parent, found := d[r]
	if !found {
		return r
	}
	d[r] = d.find(parent)
	return d[r]
}

func (d disjointSets) join(a, b workload.Ref) {
	if a, b = d.find(a), d.find(b); a != b {
		d[a] = b
	}
}
