package kubeproxy

import (
	"errors"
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

// facts are what a node shows of its kube-proxy.
type facts struct {
	// mode is that of kube-proxy's rules, or "" if there are none.
	mode config.Mode
	// families are those in which it has any. It writes each by itself.
	families []rules.Family
	// refusesEarly is set if those refuse the node's own connections to an empty Service before any translation.
	refusesEarly bool
	// otherTable is set if ours are in iptables and theirs are not in the same table, so that neither is sure to come first.
	otherTable bool
	// ipvsLink is set if the node has the link of IPVS mode, which gives it the Services' addresses.
	ipvsLink bool
}

// look reads the facts. ours is nil unless the agent writes iptables.
func look(ours *iptables.Backend) (f facts, err error) {
	f.ipvsLink, err = host.HasLink(host.IPVSLink)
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

func (f *facts) addFamily(family rules.Family, ours *iptables.Backend) error {
	mode, err := findMode(family)
	if err != nil || mode == "" {
		return err
	}
	f.mode = mode
	f.families = append(f.families, family)
	switch {
	case ours != nil:
		together, err := ours.HasChain(family, iptablesChain)
		f.otherTable = f.otherTable || !together
		return err
	case mode == config.NFTables:
		wasOld, oldErr := netfilter.HasChain(family.Netfilter(), nftablesTable, oldLayoutChain)
		isNew, newErr := netfilter.HasChain(family.Netfilter(), nftablesTable, newLayoutChain)
		f.refusesEarly = f.refusesEarly || wasOld && !isNew
		return errors.Join(oldErr, newErr)
	}
	return nil
}

// covers reports whether kube-proxy has rules, and has them in each of some families.
func (f facts) covers(families []rules.Family) bool {
	lacks := func(family rules.Family) bool { return !slices.Contains(f.families, family) }
	return f.mode != "" && !slices.ContainsFunc(families, lacks)
}

func findMode(f rules.Family) (config.Mode, error) {
	if found, err := netfilter.HasChain(f.Netfilter(), nftablesTable, nftablesChain); found || err != nil {
		return config.NFTables, err
	}
	if found, err := iptables.HasChain(f, "nat", iptablesChain); found || err != nil {
		return config.IPTables, err
	}
	if ipvs.Serves(f) {
		return config.IPVS, nil
	}
	return "", nil
}

// obstacle says why a Service that sleeps could not be woken from this node, or returns "".
func (f facts) obstacle() string {
	switch {
	case f.ipvsLink:
		return "kube-proxy is in IPVS mode, and wakeproxy goes only beside its iptables and nftables modes"
	case f.mode == "":
		return "kube-proxy's rules were not found, so Services are served in some way that wakeproxy cannot go ahead of"
	case f.refusesEarly:
		return "kube-proxy's nftables mode before 1.34 refuses the node's own connections before they can be held; upgrade it, or use its iptables mode"
	case f.otherTable:
		return "wakeproxy's iptables mode cannot go ahead of kube-proxy's rules, which are in another table; use --proxy-mode=nftables"
	}
	return ""
}

// ourFamilies returns those in which an earlier agent has left rules.
func ourFamilies() (families []rules.Family, err error) {
	for _, f := range rules.Families {
		inNFTables, nftErr := netfilter.HasChain(f.Netfilter(), "wakeproxy", "dispatch")
		inIPTables, iptErr := iptables.HasChain(f, "nat", "WAKE-SERVICES")
		err = errors.Join(err, nftErr, iptErr)
		if inNFTables || inIPTables {
			families = append(families, f)
		}
	}
	return families, err
}
