package lab

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/google/go-cmp/cmp"
)

var (
	elementList = regexp.MustCompile(`(?s)elements = \{ (.*?) \}`)
	object      = regexp.MustCompile(`(?ms)^\t(set|map|chain) .*?^\t\}$`)
	// counting is a rule that only counts, or the match that has another one count.
	counting = regexp.MustCompile(`(?m)^.* -m nfacct --nfacct-name +\S+\n|-m nfacct --nfacct-name +\S+ `)
	// counted is how far an element has counted.
	counted = regexp.MustCompile(` counter packets \d+ bytes \d+`)
	table   = regexp.MustCompile(`(?ms)^table (ip6?) wakeproxy \{$.*?^\}$`)
)

// Listing returns wakeproxy's rules on a host as the host's own tools list them, in a fixed order.
// What packets have put into sets is left out, and so are the packet counters, which render does not print.
func (p Proxy) Listing(t T, h *Host) string {
	t.Helper()
	var parts []string
	if p.Mode == "nftables" {
		Need(t, "nft")
		for _, tab := range table.FindAllStringSubmatch(counted.ReplaceAllString(h.Run(t, "nft", "list", "ruleset"), ""), -1) {
			for _, text := range object.FindAllString(tab[0], -1) {
				parts = append(parts, tab[1]+elementList.ReplaceAllStringFunc(text, func(list string) string {
					items := strings.Split(elementList.FindStringSubmatch(list)[1], ",")
					for i := range items {
						items[i] = strings.TrimSpace(items[i])
					}
					slices.Sort(items)
					return strings.Join(items, "\n\t\t")
				}))
				if last := &parts[len(parts)-1]; strings.Contains(text, "flags dynamic,timeout") {
					*last, _, _ = strings.Cut(*last, "timeout")
				}
			}
		}
		slices.Sort(parts)
		return strings.Join(parts, "\n")
	}
	for _, command := range []string{"iptables-", "ip6tables-"} {
		var name string
		for line := range strings.Lines(counting.ReplaceAllString(h.Run(t, command+p.Variant+"-save"), "")) {
			if line[0] == '*' {
				name = command + strings.TrimSpace(line)
			} else if strings.Contains(line, "WAKE-") {
				parts = append(parts, name+" "+line)
			}
		}
	}
	chainOf := func(line string) string { return strings.Join(strings.Fields(line)[:3], " ") }
	slices.SortStableFunc(parts, func(a, b string) int { return strings.Compare(chainOf(a), chainOf(b)) })
	return strings.Join(parts, "")
}

// Same returns an error unless a listing is the one wanted, and not empty.
func Same(what, want, got string) error {
	if got != want || got == "" {
		return fmt.Errorf("%s: (-want +got)\n%s", what, cmp.Diff(strings.Split(want, "\n"), strings.Split(got, "\n")))
	}
	return nil
}

// LoadRendered loads what wakeproxy render prints into an empty host, and returns that host.
func (p Proxy) LoadRendered(t T, flags ...string) *Host {
	t.Helper()
	h := NewHost(t, "scratch")
	render := func(more ...string) string {
		return Self().Run(t, slices.Concat([]string{Wakeproxy(), "render"}, flags, more)...)
	}
	if p.Mode == "nftables" {
		h.Feed(t, render(), "nft", "-f", "-")
	} else {
		h.Feed(t, render(), "iptables-"+p.Variant+"-restore", "--noflush", "--wait")
		h.Feed(t, render("--family=ipv6"), "ip6tables-"+p.Variant+"-restore", "--noflush", "--wait")
	}
	return h
}
