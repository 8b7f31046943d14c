package plan

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// frontends yields each address that a Service wants for a port in the family of one cluster IP. An
// address can come twice; its first kind counts, so that source ranges cannot be bypassed by also
// listing a load balancer's IP as an external one.
func (s *Service) frontends(port servicePort, clusterIP netip.Addr) iter.Seq2[rules.Address, rules.Kind] {
	return func(yield func(rules.Address, rules.Kind) bool) {
		at := rules.Address{IP: clusterIP, Protocol: port.protocol, Port: port.port}
		more := yield(at, rules.ClusterIP)
		for _, group := range []struct {
			ips  []netip.Addr
			kind rules.Kind
		}{{s.balancers, rules.LoadBalancerIP}, {s.external, rules.ExternalIP}} {
			for _, ip := range group.ips {
				at.IP = ip
				if more && ip.Is4() == clusterIP.Is4() {
					more = yield(at, group.kind)
				}
			}
		}
		if more && port.nodePort != 0 {
			at.IP = rules.FamilyOf(clusterIP).Unspecified()
			at.Port = port.nodePort
			yield(at, rules.NodePort)
		}
	}
}

// addressCount is at least the number of a Service's frontends.
func (s *Service) addressCount() int {
	return len(s.ports) * (2*len(s.clusterIPs) + len(s.balancers) + len(s.external))
}

// A claim is one Service's wish for an address.
type claim struct {
	owner *entry
	// isClusterIP is set if the address is at one of the owner's cluster IPs.
	isClusterIP bool
}

func (e *entry) claimTo(a rules.Address) claim {
	return claim{e, slices.Contains(e.service.clusterIPs, a.IP)}
}

// claims says who wants each address. The winner depends only on the objects, so it is the same on every node.
type claims struct {
	winners map[rules.Address]*entry
	// contested has, for the few addresses that several Services want, all of their claims, the winner's first.
	contested map[rules.Address][]claim
}

func newClaims() claims { return claims{map[rules.Address]*entry{}, map[rules.Address][]claim{}} }

func compareClaims(a, b claim) int {
	return cmp.Or(preferring(a.isClusterIP, b.isClusterIP),
		cmp.Compare(a.owner.service.created, b.owner.service.created), a.owner.name.Compare(b.owner.name))
}

func (e *entry) eachAddress(do func(rules.Address)) {
	if e.service == nil || e.service.addressCount() > maxAddresses {
		return
	}
	for _, ip := range e.service.clusterIPs {
		for _, port := range e.service.ports {
			for address := range e.service.frontends(port, ip) {
				do(address)
			}
		}
	}
}

// add enters a Service's claims, and calls affected for each Service that wants the same.
func (c claims) add(e *entry, affected func(*entry)) {
	e.eachAddress(func(address rules.Address) {
		winner := c.winners[address]
		if winner == nil || winner == e {
			c.winners[address] = e
			return
		}
		rivals := c.contested[address]
		if rivals == nil {
			rivals = []claim{winner.claimTo(address)}
		}
		for _, rival := range rivals {
			if rival.owner == e {
				return
			}
			affected(rival.owner)
		}
		mine := e.claimTo(address)
		at, _ := slices.BinarySearchFunc(rivals, mine, compareClaims)
		c.set(address, slices.Insert(rivals, at, mine))
	})
}

// remove withdraws a Service's claims, and calls affected as add does.
func (c claims) remove(e *entry, affected func(*entry)) {
	e.eachAddress(func(address rules.Address) {
		rivals := slices.DeleteFunc(c.contested[address], func(rival claim) bool { return rival.owner == e })
		if len(rivals) > 0 {
			c.set(address, rivals)
		} else if c.winners[address] == e {
			delete(c.winners, address)
		}
		for _, rival := range rivals {
			affected(rival.owner)
		}
	})
}

// set takes the claims to an address, in order.
func (c claims) set(address rules.Address, all []claim) {
	c.winners[address] = all[0].owner
	c.contested[address] = all
	if len(all) == 1 {
		delete(c.contested, address)
	}
}
