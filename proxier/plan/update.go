package plan

import (
	"maps"

	"github.com/wakeproxy/wakeproxy/rules"
)

// An Update is objects that changed, by name. A nil value is one that was deleted.
type Update struct {
	Services map[rules.Name]*Service
	Slices   map[rules.Name]*Slice
	// Nodes has at most this node.
	Nodes        map[rules.Name]*Node
	ServiceCIDRs map[rules.Name]*ServiceCIDR
}

// NewUpdate returns an empty Update.
func NewUpdate() Update {
	return Update{map[rules.Name]*Service{}, map[rules.Name]*Slice{}, map[rules.Name]*Node{}, map[rules.Name]*ServiceCIDR{}}
}

// Merge adds a later update to u, which may be zero.
func (u *Update) Merge(later Update) {
	u.Services = merged(u.Services, later.Services)
	u.Slices = merged(u.Slices, later.Slices)
	u.Nodes = merged(u.Nodes, later.Nodes)
	u.ServiceCIDRs = merged(u.ServiceCIDRs, later.ServiceCIDRs)
}

func merged[V any](earlier, later map[rules.Name]V) map[rules.Name]V {
	if len(earlier) == 0 && later != nil {
		return maps.Clone(later) // many times faster than growing a map
	}
	maps.Copy(earlier, later)
	return earlier
}
