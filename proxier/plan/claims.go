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
	kind  rules.Kind
}

// claims has everyone who wants each address, the winner first. The order depends only on the
// objects, so it is the same on every node.
type claims map[rules.Address][]claim

func compareClaims(a, b claim) int {
	return cmp.Or(preferring(a.kind == rules.ClusterIP, b.kind == rules.ClusterIP),
		cmp.Compare(a.owner.service.created, b.owner.service.created), a.owner.name.Compare(b.owner.name))
}

func (e *entry) eachClaim(do func(rules.Address, claim)) {
	if e.service == nil || e.service.addressCount() > maxAddresses {
		return
	}
	for _, ip := range e.service.clusterIPs {
		for _, port := range e.service.ports {
			for address, kind := range e.service.frontends(port, ip) {
				do(address, claim{e, kind})
			}
		}
	}
}

// add enters a Service's claims, and calls affected for each Service that wants the same.
func (c claims) add(e *entry, affected func(*entry)) {
	e.eachClaim(func(address rules.Address, mine claim) {
		rivals := c[address]
		for _, rival := range rivals {
			if rival.owner == e {
				return
			}
			affected(rival.owner)
		}
		at, _ := slices.BinarySearchFunc(rivals, mine, compareClaims)
		c[address] = slices.Insert(rivals, at, mine)
	})
}

// remove withdraws a Service's claims, and calls affected as add does.
func (c claims) remove(e *entry, affected func(*entry)) {
	e.eachClaim(func(address rules.Address, _ claim) {
		rivals := slices.DeleteFunc(c[address], func(rival claim) bool { return rival.owner == e })
		c[address] = rivals
		if len(rivals) == 0 {
			delete(c, address)
		}
		for _, rival := range rivals {
			affected(rival.owner)
		}
	})
}
