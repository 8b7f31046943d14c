package proxier

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// byCase takes a Service whose name is a capital for a large one.
type byCase struct{ rules.Backend }

func (byCase) Steps(c rules.Change) []func(context.Context) error {
	if c.New.Name.Name != strings.ToUpper(c.New.Name.Name) {
		return nil
	}
	return make([]func(context.Context) error, 3)
}

func TestWhichChangesAreWrittenWhenAddressesMove(t *testing.T) {
	// A change is a name, the address that it gives up and the one that it gets.
	for changes, want := range map[string]string{
		"a12 B34":         "whole a, in steps B",
		"A12 b31 c45":     "whole c, in steps A",
		"a12 B31":         "whole a, in steps ",
		"A12 b31 c43 d56": "whole d, in steps A",
		"A12 b31 c45 d64": "whole cd, in steps A",
		"a12 b31 C43":     "whole ab, in steps ",
		"a12 B31 c43":     "whole a, in steps ",
		"A12 b21":         "whole Ab, in steps ",
		"A12 B21 c34":     "whole ABc, in steps ",
	} {
		l := New(Config{})
		l.planner = plan.New(plan.Settings{}, rules.Abilities{})
		l.rewrite = false
		for _, text := range strings.Fields(changes) {
			name := rules.Name{Name: text[:1]}
			at := func(last byte) *plan.Plan {
				return &plan.Plan{Service: rules.Service{Name: name, ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 96, 0, last})}}}
			}
			l.addPending(plan.Change{Name: name, Old: at(text[1]), New: at(text[2])})
		}
		var whole, stepped []string
		for _, c := range l.takeWritable(byCase{}, time.Now()) {
			whole = append(whole, c.Name.Name)
		}
		for _, w := range l.longWrites {
			stepped = append(stepped, w.Name.Name)
		}
		slices.Sort(whole)
		if got := "whole " + strings.Join(whole, "") + ", in steps " + strings.Join(stepped, ""); got != want {
			t.Errorf("%s: got %q, want %q", changes, got, want)
		}
	}
}
