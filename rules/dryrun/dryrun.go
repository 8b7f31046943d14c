// Package dryrun is a back end that prints rules, and touches nothing.
package dryrun

import (
	"bytes"
	"cmp"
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
	// PodSet does the same for a PodSet.
	PodSet func(io.Writer, rules.Node, *rules.PodSet)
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
		if named := cmp.Or(c.New, c.Old); named != nil {
			texts = append(texts, difference(naming.Label(named.Name, ""), b.Syntax.Service, b.node, c.Old, c.New))
		}
	}
	return b.print(texts)
}

// UpdatePodSets does the same for PodSets.
func (b *Backend) UpdatePodSets(_ context.Context, changes []rules.PodSetChange) error {
	var texts []string
	for _, c := range changes {
		texts = append(texts, difference("the ignored pods of "+naming.Label(cmp.Or(c.New, c.Old).Name, ""), b.Syntax.PodSet, b.node, c.Old, c.New))
	}
	return b.print(texts)
}

func (b *Backend) print(texts []string) error {
	slices.Sort(texts)
	_, err := io.WriteString(b.Out, strings.Join(texts, ""))
	return err
}

// difference returns the lines of a change under a heading, or "" if it has none.
func difference[T any](what string, render func(io.Writer, rules.Node, T), node rules.Node, old, now T) string {
	lines := func(of T) []string {
		var text bytes.Buffer
		render(&text, node, of)
		return slices.Collect(strings.Lines(text.String()))
	}
	before := lines(old)
	after := lines(now)
	text := missing("- ", before, after) + missing("+ ", after, before)
	if text == "" {
		return ""
	}
	return fmt.Sprintf("# %s changed\n%s", what, text)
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
