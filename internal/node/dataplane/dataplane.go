// Package dataplane finds the network plugins that translate connections to Services by themselves. Netfilter never
// sees such a connection, so the agent could neither count it as use nor hold it, whichever mode the agent is in.
// The package only reads, and must not know what becomes of its findings.
package dataplane

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
)

// lookPeriod is the pause between two looks. A network plugin may start after the agent, or change its mode.
const lookPeriod = 2 * time.Second

// A sign is something that a data plane makes on its node.
type sign struct {
	// what names it for the operator, who has to remove one that an earlier network plugin has left behind.
	what    string
	present func() (bool, error)
}

// dataPlanes translate their pods' connections even where kube-proxy runs too. Any one sign is enough.
var dataPlanes = []struct {
	name  string
	signs []sign
}{
	{"Cilium", []sign{link("cilium_host"), iptablesChain("raw", "CILIUM_PRE_raw")}},
	// Calico makes the link only for some values of bpfHostNetworkedNATWithoutCTLB. It makes the chain whenever it
	// is in eBPF mode, and in no other.
	{"Calico's eBPF data plane", []sign{
		link("bpfin.cali"), iptablesChain("raw", "cali-untracked-policy"), nftablesChain("calico", "raw-cali-untracked-policy"),
	}},
	{"Antrea", []sign{link("antrea-gw0"), iptablesChain("raw", "ANTREA-PREROUTING")}},
	{"Kube-OVN", []sign{link("ovn0")}},
	{"OVN-Kubernetes", []sign{link("ovn-k8s-mp0")}},
}

func link(name string) sign {
	return sign{"the link " + name, func() (bool, error) { return host.HasLink(name) }}
}

func iptablesChain(table, chain string) sign {
	return sign{"the iptables chain " + chain, inAnyFamily(func(f rules.Family) (bool, error) { return iptables.HasChain(f, table, chain) })}
}

func nftablesChain(table, chain string) sign {
	return sign{"the nftables chain " + chain, inAnyFamily(func(f rules.Family) (bool, error) { return netfilter.HasChain(f.Netfilter(), table, chain) })}
}

func inAnyFamily(has func(rules.Family) (bool, error)) func() (bool, error) {
	return func() (bool, error) {
		inIPv4, err4 := has(rules.IPv4)
		inIPv6, err6 := has(rules.IPv6)
		return inIPv4 || inIPv6, errors.Join(err4, err6)
	}
}

// find describes the node's data plane, or returns "". It returns an error only if it found none, and could not
// look for every sign.
func find() (obstacle string, failures error) {
	for _, plane := range dataPlanes {
		for _, sign := range plane.signs {
			found, err := sign.present()
			if found {
				return fmt.Sprintf("%s translates connections to Services before netfilter sees them (the node has %s)", plane.name, sign.what), nil
			}
			failures = errors.Join(failures, err)
		}
	}
	return "", failures
}

// A Watcher keeps looking for such a data plane.
type Watcher struct{ Obstacle }

// NewWatcher returns a Watcher that has looked once, so that not even the node's first report can miss a data plane.
func NewWatcher() *Watcher {
	w := &Watcher{}
	w.look()
	return w
}

// Committed does nothing, as no commit bears on the data plane.
func (*Watcher) Committed(plan.Commit) {}

// Run looks again and again until ctx ends.
func (w *Watcher) Run(ctx context.Context) error {
	for pause.For(ctx, lookPeriod) {
		w.look()
	}
	return nil
}

// look changes nothing if it fails, as when legacy iptables is written meanwhile.
func (w *Watcher) look() {
	obstacle, err := find()
	if err != nil {
		klog.V(2).InfoS("Could not look for other data planes", "err", err)
		return
	}
	w.Set(obstacle)
}
