package iptables

import (
	"bufio"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// Render writes the rule set for iptables-restore --noflush, a family after the other. It leaves out the
// packet counters, with which it would load only where they exist.
func Render(to io.Writer, set *rules.Set) error {
	w := bufio.NewWriter(to)
	for _, stack := range set.Node.Stacks {
		l := layout{node: set.Node, stack: stack}
		fmt.Fprintf(w, "# %s, for %s-restore --noflush\n", stack.Family, command(stack.Family))
		for _, id := range tableIDs {
			if !l.uses(id) || set.Empty() {
				continue
			}
			var jumps []string
			for _, h := range hooks[id] {
				jumps = append(jumps, fmt.Sprintf("-I %s -j %s", h.builtin, h.target))
			}
			edit{write: l.fullTable(id, set).chains}.render(w, id.String(), jumps)
		}
	}
	return w.Flush()
}

// RenderService writes the rules that are one Service's own, a line for each.
func RenderService(w io.Writer, node rules.Node, s *rules.Service) {
	renderLines(w, node, scheme.Fragments(s))
}

// RenderPodSet does the same for a PodSet.
func RenderPodSet(w io.Writer, node rules.Node, s *rules.PodSet) {
	renderLines(w, node, step.PodFragments(s))
}

func renderLines(w io.Writer, node rules.Node, fragments iter.Seq[step.Fragment]) {
	for _, stack := range node.Stacks {
		for _, id := range tableIDs {
			var p part
			layout{node: node, stack: stack}.layOut(&p, id, fragments)
			for _, l := range p.lines {
				fmt.Fprintf(w, "%s -t %s -A %s %s\n", command(stack.Family), id, l.chain, l.text)
			}
			chains := listing{}
			for _, c := range p.chains {
				if c.body != nil {
					chains[c.name] = c.body
				}
			}
			for _, name := range slices.Sorted(maps.Keys(chains)) {
				for _, text := range chains[name] {
					fmt.Fprintf(w, "%s -t %s -A %s %s\n", command(stack.Family), id, name, text)
				}
			}
		}
	}
}

func (l layout) fullTable(id tableID, set *rules.Set) *table {
	t := l.newTable(id)
	var all part
	if expires := l.node.Expires; !expires.IsZero() && l.uses(id) {
		all.lines = []line{{chain: services, rank: expiring, text: from(expires) + "-j RETURN"}}
	}
	for _, fragments := range scheme.All(set) {
		l.layOut(&all, id, fragments)
	}
	t.replace(part{}, all)
	return t
}

// render writes an edit as one transaction, with commands for other programs' chains before its
// deletions. Declaring a chain creates it or empties it.
func (e edit) render(w io.Writer, table string, commands []string) {
	names := slices.Sorted(maps.Keys(e.write))
	fmt.Fprintf(w, "*%s\n", table)
	for _, name := range slices.Concat(names, e.remove) {
		fmt.Fprintf(w, ":%s - [0:0]\n", name)
	}
	for _, name := range names {
		for _, text := range e.write[name] {
			fmt.Fprintf(w, "-A %s %s\n", name, text)
		}
	}
	for _, c := range commands {
		fmt.Fprintln(w, c)
	}
	for _, name := range e.remove {
		fmt.Fprintf(w, "-X %s\n", name)
	}
	fmt.Fprintln(w, "COMMIT")
}
