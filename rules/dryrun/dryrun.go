// Package dryrun is a back end that prints rules, and touches nothing.
package dryrun

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A Syntax is how one real back end writes rules as text.
type Syntax struct {
	// Set writes a complete rule set.
	Set func(io.Writer, *rules.Set) error
	// Service writes a line for each rule that is one Service's own.
	Service func(io.Writer, rules.Node, *rules.Service)
}

// A Backend implements rules.Backend.
type Backend struct {
	Syntax
	Out  io.Writer
	node rules.Node
}

// Replace prints the rule set.
func (b *Backend) Replace(_ context.Context, set *rules.Set) error {
	b.node = set.Node
	return b.Set(b.Out, set)
}

// Update prints the lines that go and the lines that come.
func (b *Backend) Update(_ context.Context, changes []rules.Change) error {
	var texts []string
	for _, c := range changes {
		old, now := b.lines(c.Old), b.lines(c.New)
		if text := missing("- ", old, now) + missing("+ ", now, old); text != "" {
			named := c.New
			if named == nil {
				named = c.Old
			}
			texts = append(texts, fmt.Sprintf("# %s changed\n%s", rules.Label(named.Name, ""), text))
		}
	}
	slices.Sort(texts)
	_, err := io.WriteString(b.Out, strings.Join(texts, ""))
	return err
}

func (b *Backend) lines(s *rules.Service) []string {
	var text bytes.Buffer
	b.Service(&text, b.node, s)
	return slices.Collect(strings.Lines(text.String()))
}

// missing returns each of the lines that the others lack, once, after a prefix.
func missing(prefix string, lines, others []string) string {
	seen := map[string]bool{}
	for _, l := range others {
		seen[l] = true
	}
	var text strings.Builder
	for _, l := range lines {
		if !seen[l] {
			seen[l] = true
			text.WriteString(prefix + l)
		}
	}
	return text.String()
}

// Watch has nothing to watch.
func (b *Backend) Watch(context.Context, func(string)) error { return nil }

// Stick binds nothing.
func (b *Backend) Stick(_ rules.Name, _ *rules.Port, _ netip.Addr, candidate netip.AddrPort) (netip.AddrPort, error) {
	return candidate, nil
}

// Close has nothing to close.
func (b *Backend) Close() error { return nil }
