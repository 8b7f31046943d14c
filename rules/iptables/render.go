package iptables

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// Render writes the rule set for iptables-restore --noflush, a family after the other.
func Render(to io.Writer, set *rules.Set) error {
	w := bufio.NewWriter(to)
	for _, stack := range set.Node.Stacks {
		l := layout{set.Node, stack}
		fmt.Fprintf(w, "# %s, for %s-restore --noflush\n", stack.Family, command(stack.Family))
		for _, id := range tableIDs {
			if !l.uses(id) {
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
	for _, stack := range node.Stacks {
		for _, id := range tableIDs {
			p := layout{node, stack}.service(id, s)
			for _, l := range p.lines {
				fmt.Fprintf(w, "%s -t %s -A %s %s\n", command(stack.Family), id, l.chain, l.text)
			}
			for _, name := range slices.Sorted(maps.Keys(p.chains)) {
				for _, text := range p.chains[name] {
					fmt.Fprintf(w, "%s -t %s -A %s %s\n", command(stack.Family), id, name, text)
				}
			}
		}
	}
}

func (l layout) fullTable(id tableID, set *rules.Set) *table {
	t := l.newTable(id)
	parts := make([]part, 0, len(set.Services))
	for _, s := range set.Services {
		parts = append(parts, l.service(id, s))
	}
	t.replace(nil, parts)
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
