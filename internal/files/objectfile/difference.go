package objectfile

import (
	"reflect"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Difference returns the update that leads from one whole state to another.
func Difference(old, now plan.Update) plan.Update {
	return plan.Update{
		Services: differing(old.Services, now.Services), Slices: differing(old.Slices, now.Slices),
		Nodes: differing(old.Nodes, now.Nodes), ServiceCIDRs: differing(old.ServiceCIDRs, now.ServiceCIDRs),
	}
}

func differing[T any](old, now map[rules.Name]*T) map[rules.Name]*T {
	changed := map[rules.Name]*T{}
	for name := range old {
		if _, ok := now[name]; !ok {
			changed[name] = nil
		}
	}
	for name, object := range now {
		if !reflect.DeepEqual(old[name], object) {
			changed[name] = object
		}
	}
	return changed
}
