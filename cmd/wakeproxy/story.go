package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/client"
)

// A page has fields and sections, as kubectl describe prints them.
type page struct{ *tabwriter.Writer }

func newPage(out io.Writer) page { return page{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)} }

func (p page) field(name, value string) {
	if value != "" {
		fmt.Fprintf(p, "%s:\t%s\n", name, value)
	}
}

// section prints nothing if there is no row.
func (p page) section(heading string, rows [][]string) {
	if len(rows) > 0 {
		fmt.Fprintf(p, "\n%s:\n", heading)
	}
	for _, cells := range rows {
		fmt.Fprintf(p, "  %s\n", strings.TrimRight(strings.Join(cells, "\t"), "\t"))
	}
}

// printStories prints all that is known of each group.
func printStories(out io.Writer, groups []*client.Group) error {
	p := newPage(out)
	for i, g := range groups {
		if i > 0 {
			fmt.Fprint(p, "\n\n")
		}
		p.field("Name", rowOfGroup(g).Name.Name)
		p.field("Namespace", g.Namespace)
		p.field("State", string(g.State))
		if len(g.Blockers) == 0 || !strings.HasPrefix(strings.TrimPrefix(g.Reason, "Service "+g.Blockers[0].Service+": "), g.Blockers[0].Message) {
			p.field("Reason", g.Reason)
		}
		if g.LastClient != nil {
			p.field("Last use", lastUseCell(g.Status)+", by "+g.LastClient.String())
		} else {
			p.field("Last use", lastUseCell(g.Status))
		}
		if !g.Window.Opens.IsZero() {
			p.field("Window", windowCell(g.Status))
		}
		p.field("A sleep frees", describeResources(g.Resources))
		p.field("Time asleep", asleepCell(g.Status)+", with "+counted(g.Wakes, "wake"))
		p.section("Members", memberRows(g))
		p.section("Settings", settingRows(g.Settings))
		p.section("Blockers", blockerRows(g.Blockers))
		p.section("Warnings", blockerRows(g.Warnings))
		p.section("Last sleeps and wakes", historyRows(g.History))
	}
	return p.Flush()
}

func memberRows(g *client.Group) (rows [][]string) {
	for _, s := range g.Services {
		row := []string{"Service " + s.Name.Name, cmp.Or(strings.Join(s.Targets, ", "), none)}
		if s.State != g.State {
			row = append(row, string(s.State))
		}
		rows = append(rows, row)
	}
	for _, name := range g.OtherWorkloads {
		rows = append(rows, []string{"no Service", name})
	}
	return rows
}

func settingRows(settings []record.Setting) (rows [][]string) {
	for _, s := range settings {
		rows = append(rows, []string{s.Name + ": " + s.Value, "from " + s.From})
	}
	return rows
}

func blockerRows[B record.Blocker | record.Warning](blockers []B) (rows [][]string) {
	for _, item := range blockers {
		b := record.Blocker(item)
		if b.Service != "" {
			b.Message = "Service " + b.Service + ": " + b.Message
		}
		if rows = append(rows, []string{string(b.Reason), b.Message}); b.Remedy != "" {
			rows = append(rows, []string{"", "remedy: " + b.Remedy})
		}
	}
	return rows
}

// historyRows has the times in the reader's own zone.
func historyRows(history []client.Change) (rows [][]string) {
	for _, change := range history {
		verb, cause := "woke", change.Cause
		if change.State == client.StateOf(record.Asleep) {
			verb = "slept"
		}
		if change.Client.IsValid() {
			cause += ", from " + client.User{Address: change.Client, Pod: change.Pod}.String()
		}
		if change.Port != "" {
			cause += fmt.Sprintf(" to port %s of Service %s", change.Port, change.Service)
		}
		rows = append(rows, []string{change.At.Local().Format(time.DateTime + " MST"), verb, cause})
	}
	return rows
}
