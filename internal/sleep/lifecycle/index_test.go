package lifecycle

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// After any edits, an Index has the components that a new one would, and they keep together all that a
// decision ties together. Whatever leaves a component is told.
func TestAnIndexFollowsEdits(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	name := func() string { return fmt.Sprint("n", random.IntN(8)) }
	componentOf := func(x *group.Index, r workload.Ref) []workload.Ref {
		members, _ := x.Component(r)
		return slices.SortedFunc(slices.Values(members), workload.CompareRefs)
	}
	a := &bench{api: newAPI()}
	index := group.NewIndex(limits)
	for step := range 2000 {
		edited := name()
		r := group.ServiceRef(edited)
		if step%2 == 0 {
			r = ref(workload.Deployment, edited)
		}
		isService := r.Kind == group.ServiceKind
		before := componentOf(index, r)
		told := []workload.Ref{r}
		switch deletes := random.IntN(4) == 0; {
		case isService && deletes:
			delete(a.services, edited)
		case isService:
			a.addService(edited, name(), []string{"depends-on=" + name(), "targets=deployment/" + name(), "", ""}[random.IntN(4)], "unidle=true")
			if random.IntN(3) == 0 {
				a.addHeadless(edited, name())
			}
		case deletes:
			delete(a.workloads, edited)
		default:
			a.editWorkload(edited, func(w *workload.Workload) {
				w.PodLabels = map[string]string{"app": name()}
			})
			if random.IntN(2) == 0 {
				a.dials(edited, name())
			}
		}
		var object metav1.Object
		if s := a.services[edited]; isService && s != nil {
			object = s
		} else if w := a.workloads[edited]; !isService && w != nil {
			object = w
		}
		told = append(told, index.Set(r, object)...)

		for _, member := range before {
			if !slices.ContainsFunc(componentOf(index, member), func(m workload.Ref) bool { return slices.Contains(told, m) }) {
				t.Fatalf("step %d: %s left the component of %s untold", step, member, r)
			}
		}
		fresh := group.NewIndex(limits)
		for _, w := range a.workloads {
			fresh.Set(w.Ref(), w)
		}
		for _, s := range a.services {
			fresh.Set(group.ServiceRef(s.Name), s)
		}
		_, groups := group.Resolve(a.objects(), limits)
		for _, g := range groups {
			first := g.Members[0]
			component := componentOf(index, group.ServiceRef(first.Name))
			if want := componentOf(fresh, group.ServiceRef(first.Name)); !slices.Equal(component, want) {
				t.Fatalf("step %d: the component of %s is %v, want %v", step, first.Name, component, want)
			}
			tied := slices.Clone(g.Sleepers)
			for _, other := range slices.Concat(g.Members, g.Bystanders, first.Dependencies) {
				tied = append(tied, group.ServiceRef(other.Name))
			}
			if slices.ContainsFunc(tied, func(r workload.Ref) bool { return !slices.Contains(component, r) }) {
				t.Fatalf("step %d: the component %v lacks some of %v", step, component, tied)
			}
		}
	}
}
