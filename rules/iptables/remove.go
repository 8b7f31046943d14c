package iptables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/sysctl"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Remove deletes wakeproxy's chains in each variant that is installed, and reports whether there
// were any.
func Remove(ctx context.Context) (bool, error) {
	return remove(ctx, inEachVariant(isOurs))
}

// RemoveKubeProxy deletes the chains of kube-proxy's iptables and IPVS modes, and reports whether there were any.
func RemoveKubeProxy(ctx context.Context) (bool, error) {
	return remove(ctx, inEachVariant(isKubeProxys))
}

// RemoveKubeProxy is the function of that name, but leaves KUBE-MARK-MASQ, which b keeps up.
func (b *Backend) RemoveKubeProxy(ctx context.Context) (bool, error) {
	doomed := inEachVariant(isKubeProxys)
	doomed[b.variant] = func(chain string) bool { return isKubeProxys(chain) && chain != markMasq }
	return remove(ctx, doomed)
}

// RemoveOtherVariant deletes wakeproxy's chains in the variant that b does not use.
func (b *Backend) RemoveOtherVariant(ctx context.Context) (bool, error) {
	doomed := inEachVariant(isOurs)
	delete(doomed, b.variant)
	return remove(ctx, doomed)
}

// A selection picks chains by name.
type selection func(chain string) bool

func inEachVariant(s selection) map[variant]selection {
	return map[variant]selection{nft: s, legacy: s}
}

// isKubeProxys lists names because kubelet and network plugins use the prefix KUBE- too.
func isKubeProxys(chain string) bool {
	switch chain {
	case "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-NODEPORTS", "KUBE-POSTROUTING", "KUBE-FORWARD",
		"KUBE-PROXY-FIREWALL", "KUBE-PROXY-CANARY", markMasq:
		return true
	case "KUBE-NODE-PORT", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER": // of IPVS mode
		return true
	}
	return slices.ContainsFunc([]string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-SEP-", "KUBE-EXT-", "KUBE-FW-", "KUBE-XLB-"},
		func(p string) bool { return strings.HasPrefix(chain, p) })
}

func remove(ctx context.Context, byVariant map[variant]selection) (removed bool, err error) {
	for _, v := range slices.Sorted(maps.Keys(byVariant)) {
		doomed := byVariant[v]
		for _, f := range rules.Families {
			t, missing := findTool(v, f)
			if missing != nil {
				err = errors.Join(err, t.checkAbsent(doomed, missing))
				continue
			}
			// Filter goes first: its rules drop what nat does not translate.
			for _, table := range []string{"filter", "nat", "raw", "mangle"} {
				did, tableErr := t.removeChains(ctx, table, doomed)
				removed = removed || did
				err = errors.Join(err, tableErr)
			}
		}
	}
	return removed, err
}

// checkAbsent fails if there are chains to remove, for which the commands are missing.
func (t tool) checkAbsent(doomed selection, missing error) error {
	found, _ := t.outline(nat.String()) // a kernel without this variant has none
	for name := range found.chains {
		if doomed(name) && name != markMasq {
			return fmt.Errorf("cannot remove chain %s and others: %w", name, missing)
		}
	}
	return nil
}

// builtins are in the order of the kernel's hooks.
var builtins = []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// removeChains deletes chains, and the jumps to them from built-in chains. One that another
// program's rule leads to is emptied and stays.
func (t tool) removeChains(ctx context.Context, table string, doomed selection) (bool, error) {
	// Most often there are none, and a large table need not be printed to find that out.
	if found, err := t.outline(table); err == nil && !slices.ContainsFunc(slices.Collect(maps.Keys(found.chains)), doomed) {
		return false, nil
	}
	found, err := t.save(ctx, table)
	if errors.Is(err, errNoSupport) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	doomed = withMarkMasq(doomed, found)
	var unhook []string
	needed := map[string]bool{}
	handles := map[string][]uint64{}
	for name, body := range found.chains {
		for i, rule := range body {
			switch target := targetOf(rule); {
			case doomed(name) || !doomed(target):
			case !slices.Contains(builtins, name) || target == markMasq:
				needed[target] = true
			case found.outline:
				handles[name] = append(handles[name], found.handles[name][i])
			default:
				unhook = append(unhook, fmt.Sprintf("-D %s %s", name, rule))
			}
		}
	}
	e := edit{write: listing{}}
	for name, body := range found.chains {
		if doomed(name) && !needed[name] {
			e.remove = append(e.remove, name)
		} else if doomed(name) && name != markMasq && len(body) > 0 {
			e.write[name] = nil
		}
	}
	if doomed(prefix + "INPUT") {
		t.closeLoopback(found)
	}
	if err := t.deleteRules(table, handles); err != nil {
		return false, err
	}
	return !e.empty(), t.restore(ctx, table, e, unhook...)
}

// withMarkMasq has that chain go with the one of ours that acts on its mark, unless kube-proxy's does too.
func withMarkMasq(doomed selection, found snapshot) selection {
	_, ours := found.chains[prefix+"POSTROUTING"]
	_, theirs := found.chains["KUBE-POSTROUTING"]
	if !ours || theirs || !doomed(prefix+"POSTROUTING") {
		return doomed
	}
	return func(chain string) bool { return doomed(chain) || chain == markMasq }
}

// closeLoopback is called before our guard leaves a table. It turns route_localnet off, unless
// kubelet's guard stays.
func (t tool) closeLoopback(found snapshot) {
	input := found.chains[prefix+"INPUT"]
	if found.outline && len(input) > 0 {
		if client, err := t.client(); err == nil {
			input, _ = client.List(filter.String(), prefix+"INPUT")
		}
	}
	guarded := slices.ContainsFunc(input, func(rule string) bool { return normalized(rule) == normalized(loopbackGuard) })
	if guarded && len(found.chains["KUBE-FIREWALL"]) == 0 {
		if err := sysctl.Set(sysctl.RouteLocalnet, 0); err != nil {
			klog.ErrorS(err, "Neighbours can reach this node's loopback addresses until route_localnet is turned off")
		}
	}
}
