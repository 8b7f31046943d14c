package kernel

import (
	"strings"
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/node/dataplane"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestEachSignOfAnotherDataPlaneIsEnough(t *testing.T) {
	lab.Need(t, "ip", "nft", "iptables-nft", "iptables-legacy")
	const calico = "Calico's eBPF data plane"
	for command, want := range map[string]string{
		"ip link add bpfin.cali type veth":                                          calico,
		"iptables-nft -t raw -N cali-untracked-policy":                              calico,
		"ip6tables-nft -t raw -N cali-untracked-policy":                             calico,
		"iptables-legacy -t raw -N cali-untracked-policy":                           calico,
		"nft add table ip calico ; add chain ip calico raw-cali-untracked-policy":   calico,
		"nft add table ip6 calico ; add chain ip6 calico raw-cali-untracked-policy": calico,
		"ip link add cilium_host type veth":                                         "Cilium",
		"iptables-nft -t raw -N CILIUM_PRE_raw":                                     "Cilium",
		"ip link add antrea-gw0 type veth":                                          "Antrea",
		"iptables-legacy -t raw -N ANTREA-PREROUTING":                               "Antrea",
		"ip link add ovn0 type veth":                                                "Kube-OVN",
		"ip link add ovn-k8s-mp0 type veth":                                         "OVN-Kubernetes",
		// Calico's standard data plane leaves Services to netfilter.
		"ip link add vxlan.calico type veth":                                "",
		"iptables-nft -t raw -N cali-PREROUTING":                            "",
		"iptables-legacy -t raw -N cali-PREROUTING":                         "",
		"nft add table ip calico ; add chain ip calico raw-cali-PREROUTING": "",
	} {
		node := lab.NewHost(t, "node")
		node.Run(t, strings.Fields(command)...)
		var cause string
		node.Do(func() { cause = dataplane.NewWatcher().Cause() })
		if got, _, _ := strings.Cut(cause, " translates connections"); got != want {
			t.Errorf("after %s, the obstacle is %q, want %q", command, cause, want)
		}
	}
}
