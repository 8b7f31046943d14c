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

// Merge adds a later update to u.
func (u Update) Merge(later Update) {
	maps.Copy(u.Services, later.Services)
	maps.Copy(u.Slices, later.Slices)
	maps.Copy(u.Nodes, later.Nodes)
	maps.Copy(u.ServiceCIDRs, later.ServiceCIDRs)
}
