package nftables

import (
	"bufio"
	"fmt"
	"io"
	"strings"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// Render writes the rule set in the syntax of nft -f. Loading it replaces wakeproxy's tables.
func Render(to io.Writer, all *rules.Set) error {
	w := bufio.NewWriter(to)
	wanted := scheme.All(all)
	for _, stack := range all.Node.Stacks {
		t := newTable(newLayout(all.Node, stack, false))
		fmt.Fprintf(w, "table %[1]s %[2]s\ndelete table %[1]s %[2]s\n", t.name, tableName)
		if all.Empty() {
			continue
		}
		elements := map[string]*strings.Builder{}
		objects := t.fill(wanted, func(e element) {
			if elements[e.set.name] == nil {
				elements[e.set.name] = &strings.Builder{}
			}
			fmt.Fprintf(elements[e.set.name], "\t\t\t%s\n", e.line())
		})
		fmt.Fprintf(w, "table %s %s {\n", t.name, tableName)
		for _, s := range objects.sets {
			if lines := elements[s.name]; lines != nil {
				fmt.Fprintf(w, "\t%s {\n\t\t%s\n\t\telements = {\n%s\t\t}\n\t}\n", s.title(), s.declaration(), lines)
			} else {
				fmt.Fprintf(w, "\t%s { %s; }\n", s.title(), s.declaration())
			}
		}
		for _, c := range objects.chains {
			c.render(w)
		}
		fmt.Fprintln(w, "}")
	}
	return w.Flush()
}

// RenderService writes the elements and chains that are one Service's own, a line for each.
func RenderService(to io.Writer, node rules.Node, s *rules.Service) {
	renderLines(to, node, scheme.Fragments(s))
}

// RenderPodSet does the same for a PodSet.
func RenderPodSet(to io.Writer, node rules.Node, s *rules.PodSet) {
	renderLines(to, node, step.PodFragments(s))
}

func renderLines(to io.Writer, node rules.Node, all fragments) {
	for _, stack := range node.Stacks {
		newLayout(node, stack, false).layOut(lineSink{to}, all)
	}
}

type lineSink struct{ w io.Writer }

func (lineSink) set(*set)            {}
func (l lineSink) element(e element) { fmt.Fprintf(l.w, "%s: %s\n", e.set.title(), e.line()) }

func (l lineSink) chain(c *chain) {
	if c.label == "" {
		return
	}
	for _, r := range c.rules {
		fmt.Fprintf(l.w, "chain %s: %s # %s\n", c.name, r.text, c.label)
	}
}

func (s *set) title() string {
	if s.hasVerdicts() || s.value != nil {
		return "map " + s.name
	}
	return "set " + s.name
}

func (s *set) declaration() string {
	typeName := func(f field) string { return f.typ.name }
	text := "type " + s.key.join(typeName)
	switch {
	case s.isDeclaredByExpression():
		text = fmt.Sprintf("typeof %s : %s", s.key, s.value)
	case s.hasVerdicts():
		text += " : verdict"
	case s.value != nil:
		text += " : " + s.value.join(typeName)
	}
	if s.size != 0 {
		text += fmt.Sprintf("; size %d", s.size)
	}
	if s.isFilledByPackets() {
		text += "; flags dynamic,timeout"
	}
	if s.kind == counterSet {
		text += "; counter"
	}
	return text
}

// line returns an element as part of a list.
func (e element) line() string {
	key := fmt.Sprintf("%s . %d", e.address.Protocol, e.address.Port)
	if !e.address.IsNodePort() {
		key = e.address.IP.String() + " . " + key
	}
	switch e.set.kind {
	case verdictMap:
		return fmt.Sprintf(`%s comment "%s" : %s,`, key, e.label, e.verdict)
	case frontendSet:
		return fmt.Sprintf(`%s comment "%s",`, key, e.label)
	case shardMap:
		return fmt.Sprintf("%s : %s,", e.set.key[0].typ.text(e.slot), e.verdict)
	case endpointMap:
		key = fmt.Sprintf("%s . %d : %s . %d", key, e.slot, e.endpoint.Addr(), e.endpoint.Port())
	case tableMap:
		key = fmt.Sprintf("%d . %d . %d : %s", uint32(e.tag>>32), uint32(e.tag), e.slot, e.endpoint.Addr())
	case memberSet:
		key = key + " . " + e.endpoint.Addr().String()
	case hairpinSet:
		key = fmt.Sprintf("%[1]s . %[1]s", e.address.IP)
	case ipSet, affinityMap, recentSet:
		key = e.address.IP.String()
	case addressSet, counterSet:
	}
	return key + ", # " + e.label
}

func (c *chain) render(w io.Writer) {
	fmt.Fprintf(w, "\tchain %s {\n", c.name)
	if c.label != "" {
		fmt.Fprintf(w, "\t\tcomment \"%s\"\n", c.label)
	}
	if h := c.hook; h != nil {
		fmt.Fprintf(w, "\t\ttype %s hook %s priority %d; policy accept;\n", h.kind, h.name, h.priority)
	}
	for _, r := range c.rules {
		fmt.Fprintf(w, "\t\t%s\n", r.text)
	}
	fmt.Fprintln(w, "\t}")
}
