package kubeproxy

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
)

const (
	kubeProxyTable = "kube-proxy"
	// markerChain is an empty chain in kube-proxy's table. Calico uses nftables only while that table has a
	// chain, and restarts into another data plane when it has none.
	markerChain = "replaced-by-wakeproxy"
)

// removeOurTables takes the marker too. It leaves kube-proxy's table if kube-proxy has come back to it.
func removeOurTables(context.Context) (bool, error) {
	_, err := netfilter.RemoveInEachFamily(func(c *netfilter.Conn, family uint8) (bool, error) {
		return false, c.RemoveChain(family, kubeProxyTable, markerChain)
	})
	if err != nil {
		return false, err
	}
	return nftables.Remove()
}

func removeKubeProxyTables(context.Context) (bool, error) {
	return netfilter.RemoveInEachFamily(func(c *netfilter.Conn, family uint8) (bool, error) { return c.RemoveTable(family, kubeProxyTable) })
}

// emptyKubeProxyTables leaves those that exist with only the marker, and reports whether they had anything else.
func emptyKubeProxyTables(context.Context) (bool, error) {
	return netfilter.RemoveInEachFamily(func(c *netfilter.Conn, family uint8) (bool, error) {
		hasRules := false
		if err := c.Dump(unix.NFT_MSG_GETRULE, family, kubeProxyTable, "", func(netfilter.Attrs) { hasRules = true }); err != nil {
			return false, err
		}
		marked, err := c.HasChain(family, kubeProxyTable, markerChain)
		if err != nil || marked && !hasRules {
			return false, err
		}
		return c.EmptyTable(family, kubeProxyTable, markerChain)
	})
}

// markKubeProxyTables makes sure that they exist and have the marker.
func markKubeProxyTables(families []rules.Family) error {
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, f := range families {
		if err := conn.AddChain(f.Netfilter(), kubeProxyTable, markerChain); err != nil {
			return err
		}
	}
	return nil
}
