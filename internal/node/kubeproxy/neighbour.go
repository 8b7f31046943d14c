// Package kubeproxy finds out which other proxy a node has, and whether connections can be held ahead of it.
// It only reads, and must not know what becomes of its findings.
package kubeproxy

import (
	"errors"
	"net"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy/ipvs"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
)

const (
	// kube-proxy makes each of these chains in the transaction that writes its Services, and not before.
	nftablesTable, nftablesChain = "kube-proxy", "services"
	iptablesChain                = "KUBE-NODEPORTS"
	// The first of these goes with a layout that refuses the node's own packets before translation. An upgrade to
	// the layout of the second leaves it behind.
	oldLayoutChain, newLayoutChain = "filter-output-post-dnat", "filter-output-pre-dnat"
)

// A sign is a link that a proxy makes, by which it is known.
type sign struct{ link, obstacle string }

// signs are of the proxies whose connections do not all meet the nat chains. Most translate
// their pods' connections even where kube-proxy runs too.
var signs = []sign{
	{"cilium_host", "Cilium translates connections to Services before netfilter sees them"},
	{"bpfin.cali", "Calico's eBPF data plane translates connections to Services before netfilter sees them"},
	{"antrea-gw0", "Antrea translates connections to Services before netfilter sees them"},
	{"ovn0", "Kube-OVN translates connections to Services before netfilter sees them"},
	{host.IPVSLink, "kube-proxy is in IPVS mode, and wakeproxy goes only beside its iptables and nftables modes"},
}

// Facts are what a node shows of its proxy.
type Facts struct {
	// Mode is that of kube-proxy's rules, or "" if there are none.
	Mode config.Mode
	// families are those in which it has any. It writes each by itself.
	families []rules.Family
	// refusesEarly is set if those refuse the node's own connections to an empty Service before any translation.
	refusesEarly bool
	// apart is set if ours are in iptables and theirs are not in the same table, so that neither is sure to come first.
	apart bool
	// other is what the first sign that is there says.
	other string
}

// Look reads the facts. ours is nil unless the agent writes iptables.
func Look(ours *iptables.Backend) (f Facts, err error) {
	f.other, err = findSign()
	if err != nil {
		return f, err
	}
	for _, family := range rules.Families {
		if err := f.addFamily(family, ours); err != nil {
			return f, err
		}
	}
	return f, nil
}

func (f *Facts) addFamily(family rules.Family, ours *iptables.Backend) error {
	mode, err := findMode(family)
	if err != nil || mode == "" {
		return err
	}
	f.Mode = mode
	f.families = append(f.families, family)
	switch {
	case ours != nil:
		together, err := ours.HasChain(family, iptablesChain)
		f.apart = f.apart || !together
		return err
	case mode == config.NFTables:
		wasOld, oldErr := netfilter.HasChain(family.Netfilter(), nftablesTable, oldLayoutChain)
		isNew, newErr := netfilter.HasChain(family.Netfilter(), nftablesTable, newLayoutChain)
		f.refusesEarly = f.refusesEarly || wasOld && !isNew
		return errors.Join(oldErr, newErr)
	}
	return nil
}

// Covers reports whether kube-proxy has rules, and has them in each of some families.
func (f Facts) Covers(families []rules.Family) bool {
	lacks := func(family rules.Family) bool { return !slices.Contains(f.families, family) }
	return f.Mode != "" && !slices.ContainsFunc(families, lacks)
}

func findSign() (obstacle string, err error) {
	links, err := net.Interfaces()
	for _, s := range signs {
		for _, link := range links {
			if link.Name == s.link {
				return s.obstacle, nil
			}
		}
	}
	return "", err
}

func findMode(f rules.Family) (config.Mode, error) {
	if found, err := netfilter.HasChain(f.Netfilter(), nftablesTable, nftablesChain); found || err != nil {
		return config.NFTables, err
	}
	if found, err := iptables.HasChain(f, iptablesChain); found || err != nil {
		return config.IPTables, err
	}
	if ipvs.Serves(f) {
		return config.IPVS, nil
	}
	return "", nil
}

// Obstacle says why a Service that sleeps could not be woken from this node, or returns "".
func (f Facts) Obstacle() string {
	switch {
	case f.other != "":
		return f.other
	case f.Mode == "":
		return "kube-proxy's rules were not found, so Services are served in some way that wakeproxy cannot go ahead of"
	case f.refusesEarly:
		return "kube-proxy's nftables mode before 1.34 refuses the node's own connections before they can be held; upgrade it, or use its iptables mode"
	case f.apart:
		return "wakeproxy's iptables mode cannot go ahead of kube-proxy's rules, which are in another table; use --proxy-mode=nftables"
	}
	return ""
}

// OurFamilies returns those in which an earlier agent has left rules.
func OurFamilies() (families []rules.Family, err error) {
	for _, f := range rules.Families {
		inNFTables, nftErr := netfilter.HasChain(f.Netfilter(), "wakeproxy", "dispatch")
		inIPTables, iptErr := iptables.HasChain(f, "WAKE-SERVICES")
		err = errors.Join(err, nftErr, iptErr)
		if inNFTables || inIPTables {
			families = append(families, f)
		}
	}
	return families, err
}
