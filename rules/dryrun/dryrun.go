// Package dryrun is a back end that prints rules, and touches nothing.
package dryrun

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Syntax is what one real back end can do, and how it writes rules as text.
type Syntax struct {
	Name      string
	Abilities rules.Abilities
	// Set writes a complete rule set.
	Set func(io.Writer, *rules.Set) error
	// Service writes a line for each rule that is one Service's own.
	Service func(io.Writer, rules.Node, *rules.Service)
}

// A Backend implements rules.Backend.
type Backend struct {
	Syntax Syntax
	Out    io.Writer
	node   rules.Node
}

// Name returns that of the real back end.
func (b *Backend) Name() string { return b.Syntax.Name }

// Abilities returns those of the real back end.
func (b *Backend) Abilities() rules.Abilities { return b.Syntax.Abilities }

// Replace prints the rule set.
func (b *Backend) Replace(_ context.Context, set *rules.Set) error {
	b.node = set.Node
	return b.Syntax.Set(b.Out, set)
}

// Update prints the lines that go and the lines that come.
func (b *Backend) Update(_ context.Context, changes []rules.Change) error {
	var texts []string
	for _, c := range changes {
		old := b.lines(c.Old)
		now := b.lines(c.New)
		if text := missing("- ", old, now) + missing("+ ", now, old); text != "" {
			named := c.New
			if named == nil {
				named = c.Old
			}
			texts = append(texts, fmt.Sprintf("# %s changed\n%s", naming.Label(named.Name, ""), text))
		}
	}
	slices.Sort(texts)
	_, err := io.WriteString(b.Out, strings.Join(texts, ""))
	return err
}

func (b *Backend) lines(s *rules.Service) []string {
	var text bytes.Buffer
	b.Syntax.Service(&text, b.node, s)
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

// Close has nothing to close.
func (b *Backend) Close() error { return nil }
