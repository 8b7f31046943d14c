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
	pool := l.port.Balanced(route)
	if !l.isPaged(pool) {
		return l.pick(pool)
	}
	for page := range step.Pages(pool) {
		name := chainName("G", l.owner, l.port, pageDetail(route, page))
		l.chains = append(l.chains, ownChain{name: name})
		body = append(body, probability(step.PageOf(pool, page).Size(), pool.Size()-page*step.PageSize)+"-j "+name)
	}
	l.pageChain(route, 0)
	return body
}

// isPaged leaves a pool with affinity whole: an endpoint's chain must not go while it moves from page to page. Nor
// could pages of different sizes take exact turns.
func (l portLayout) isPaged(pool rules.Pool) bool {
	return pool.Size() > step.PageSize && l.port.Affinity == 0 && pool.Balance != rules.RoundRobin
}

func pageDetail(route rules.Route, page int) string { return fmt.Sprint(route, " ", page) }

// pageChain makes the chain of one page, if the pool has it.
func (l portLayout) pageChain(route rules.Route, page int) {
	pool := l.port.Balanced(route)
	if l.isPaged(pool) && page < step.Pages(pool) {
		l.ownChain("G", pageDetail(route, page), func(l portLayout) []string { return l.pick(step.PageOf(pool, page)) })
	}
}

// pick returns the rules that choose among a pool's slots.
func (l portLayout) pick(pool rules.Pool) (body []string) {
	if l.port.Affinity == 0 {
		for _, c := range choices(pool) {
			body = append(body, l.dnat(c.match, c.endpoint))
		}
		return body
	}
	for _, endpoint := range pool.Endpoints {
		name := endpointName(l.owner, l.port, endpoint)
		l.chains = append(l.chains, ownChain{name, []string{l.dnat(l.recent("--set", name), endpoint)}})
		body = append(body, l.recent(fmt.Sprintf("--rcheck --seconds %d --reap", l.port.Affinity/time.Second), name)+"-j "+name)
	}
	for _, c := range choices(pool) {
		body = append(body, c.match+"-j "+endpointName(l.owner, l.port, c.endpoint))
	}
	return body
}

// A choice is an endpoint, with a match that takes its share of the connections which those before it have left.
type choice struct {
	match    string
	endpoint netip.AddrPort
}

func choices(pool rules.Pool) []choice {
	all := make([]choice, 0, len(pool.Endpoints))
	left := pool.Size()
	if pool.Balance == rules.RoundRobin {
		for slot := range pool.Size() {
			all = append(all, choice{oneIn(left - slot), pool.At(slot)})
		}
		return all
	}
	counts := make([]int, len(pool.Endpoints))
	for _, index := range pool.Slots {
		counts[index]++
	}
	for i, count := range counts {
		if pool.Slots == nil {
			count = 1
		}
		if count > 0 {
			all = append(all, choice{probability(count, left), pool.Endpoints[i]})
			left -= count
		}
	}
	return all
}

// oneIn matches the first packet, and then each nth.
func oneIn(n int) string {
	if n == 1 {
		return ""
	}
	return fmt.Sprintf("-m statistic --mode nth --every %d --packet 0 ", n)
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
