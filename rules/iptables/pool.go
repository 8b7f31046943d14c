package iptables

import (
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

func (l portLayout) poolChain(route rules.Route) string {
	return l.ownChain("P", route.String(), func(l portLayout) []string { return l.pool(route) })
}

// pool returns the rules that pick an endpoint. A large pool has a chain for each page, of which they pick one.
func (l portLayout) pool(route rules.Route) (body []string) {
	pool := l.port.Pool(route)
	if !l.isPaged(pool) {
		return l.pick(pool)
	}
	for page := range step.Pages(pool) {
		name := chainName("G", l.owner, l.port, pageDetail(route, page))
		l.chains = append(l.chains, ownChain{name: name})
		body = append(body, probability(len(step.PageOf(pool, page)), len(pool)-page*step.PageSize)+"-j "+name)
	}
	l.pageChain(route, 0)
	return body
}

// isPaged leaves a pool with affinity whole: an endpoint's chain must not go while it moves from page to page.
func (l portLayout) isPaged(pool []netip.AddrPort) bool {
	return len(pool) > step.PageSize && l.port.Affinity == 0
}

func pageDetail(route rules.Route, page int) string { return fmt.Sprint(route, " ", page) }

// pageChain makes the chain of one page, if the pool has it.
func (l portLayout) pageChain(route rules.Route, page int) {
	pool := l.port.Pool(route)
	if l.isPaged(pool) && page < step.Pages(pool) {
		l.ownChain("G", pageDetail(route, page), func(l portLayout) []string { return l.pick(step.PageOf(pool, page)) })
	}
}

// pick returns the rules that choose among endpoints: of n that are left, the next with chance 1/n.
func (l portLayout) pick(endpoints []netip.AddrPort) []string {
	var recall, pick []string
	for i, endpoint := range endpoints {
		chance := probability(1, len(endpoints)-i)
		if l.port.Affinity == 0 {
			pick = append(pick, l.dnat(chance, endpoint))
			continue
		}
		name := endpointName(l.owner, l.port, endpoint)
		l.chains = append(l.chains, ownChain{name, []string{l.dnat(l.recent("--set", name), endpoint)}})
		recall = append(recall, l.recent(fmt.Sprintf("--rcheck --seconds %d --reap", l.port.Affinity/time.Second), name)+"-j "+name)
		pick = append(pick, chance+"-j "+name)
	}
	return append(recall, pick...)
}

func probability(chances, in int) string {
	if chances == in {
		return ""
	}
	const scale = 1 << 31 // the kernel's unit
	return fmt.Sprintf("-m statistic --mode random --probability %.11f ", math.Round(scale*float64(chances)/float64(in))/scale)
}

func (l portLayout) recent(action, name string) string {
	mask := "255.255.255.255"
	if l.port.Family == rules.IPv6 {
		mask = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"
	}
	return fmt.Sprintf("-m recent %s --name %s --mask %s --rsource ", action, name, mask)
}

func (l portLayout) dnat(match string, to netip.AddrPort) string {
	return fmt.Sprintf("-p %s %s-j DNAT --to-destination %s", l.port.Protocol, match, to)
}
