package group

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
)

// maxSettings keeps a record small.
const maxSettings = 64

// Settings returns the annotations that are in force in the group, each with where it stands. A Service that follows
// another has that one's, so they are listed once.
func (g *Group) Settings() []record.Setting {
	type setting struct{ key, value, kindOfSource string }
	sources := map[setting][]string{}
	add := func(kindOfSource, source, key, value string) {
		if at := (setting{key, value, kindOfSource}); !annotation.IsAboutTraffic(key) && !slices.Contains(sources[at], source) {
			sources[at] = append(sources[at], source)
		}
	}
	impliesIdleAfter := g.WindowsOnly != nil && g.WindowsOnly.ScheduleAlone
	for _, s := range slices.Concat(g.Members, g.Bystanders) {
		for key, value := range s.owners {
			add("Service", "Service "+s.Name, key, value)
		}
		impliesIdleAfter = impliesIdleAfter || g.IsMember(s) && s.Policy.IdleAfter > 0 && s.owners[annotation.IdleAfter]+s.inherited[annotation.IdleAfter] == ""
	}
	if settings := g.objects.Settings; settings != nil && g.Subject == nil {
		for key, value := range settings.Defaults {
			inherits := func(s *Service) bool { return s.owners[key] == "" && s.inherited[key] == value }
			if len(g.Members) == 0 || slices.ContainsFunc(g.Members, inherits) {
				add("Namespace", settings.sourceOf(key), key, value)
			}
		}
	}
	refs := g.Annotatable()
	if g.Subject != nil {
		refs = append(refs, g.Subject.Ref())
	}
	for _, r := range refs {
		for _, w := range g.Parts(r) {
			for key, value := range w.Read {
				add("workload", r.String(), key, value)
			}
		}
	}
	if impliesIdleAfter {
		add("", "the default", annotation.IdleAfter, annotation.DefaultIdleAfter.String())
	}

	var all []record.Setting
	for _, s := range slices.SortedFunc(maps.Keys(sources), func(a, b setting) int {
		return cmp.Or(strings.Compare(a.key, b.key), strings.Compare(a.kindOfSource, b.kindOfSource), strings.Compare(a.value, b.value))
	}) {
		from := sources[s][0]
		if more := len(sources[s]) - 1; more > 0 {
			from += fmt.Sprintf(" and %d more", more)
		}
		all = append(all, record.Setting{Name: record.Line(annotation.Short(s.key)), Value: record.Line(fmt.Sprintf("%.200s", s.value)), From: record.Line(from)})
	}
	return all[:min(len(all), maxSettings)]
}
