package lifecycle

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// After any edits, an Index has the groups that a new one would, and they keep together all that a
// decision ties together. Whatever leaves a group is told.
func TestAnIndexFollowsEdits(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	name := func() string { return fmt.Sprint("n", random.IntN(8)) }
	groupOf := func(x *Index, r Ref) []Ref {
		members, _ := x.Group(r)
		return slices.SortedFunc(slices.Values(members), compareRefs)
	}
	a := newAPI()
	index := NewIndex(limits)
	for step := range 2000 {
		edited := name()
		r := ServiceRef(edited)
		if step%2 == 0 {
			r = Ref{deployments, edited}
		}
		before := groupOf(index, r)
		told := []Ref{r}
		switch deletes := random.IntN(4) == 0; {
		case r.IsService() && deletes:
			delete(a.services, edited)
		case r.IsService():
			a.addService(edited, name(), []string{"depends-on=" + name(), "targets=deployment/" + name(), "", ""}[random.IntN(4)])
		case deletes:
			delete(a.workloads, edited)
		default:
			a.editWorkload(edited, func(w *Workload) { w.PodLabels = map[string]string{"app": name()} })
		}
		if r.IsService() {
			told = append(told, index.SetService(r, a.services[edited])...)
		} else {
			told = append(told, index.SetWorkload(r, a.workloads[edited])...)
		}

		for _, member := range before {
			if !slices.ContainsFunc(groupOf(index, member), func(m Ref) bool { return slices.Contains(told, m) }) {
				t.Fatalf("step %d: %s left the group of %s untold", step, member, r)
			}
		}
		fresh := NewIndex(limits)
		for _, w := range a.workloads {
			fresh.SetWorkload(w.Ref(), w)
		}
		for _, s := range a.services {
			fresh.SetService(ServiceRef(s.Name), s)
		}
		v := newView(a.objects(), limits)
		for _, s := range v.services {
			group := groupOf(index, ServiceRef(s.Name))
			if want := groupOf(fresh, ServiceRef(s.Name)); !slices.Equal(group, want) {
				t.Fatalf("step %d: the group of %s is %v, want %v", step, s.Name, group, want)
			}
			tied := slices.Clone(s.uses)
			for _, other := range slices.Concat(s.siblings, s.dependents) {
				tied = append(tied, ServiceRef(other.Name))
			}
			if slices.ContainsFunc(tied, func(r Ref) bool { return !slices.Contains(group, r) }) {
				t.Fatalf("step %d: the group %v lacks some of %v", step, group, tied)
			}
		}
	}
}
