package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/rules"
)

// IPVSSettings are for a node that kube-proxy has served in IPVS mode.
type IPVSSettings struct {
	// Others are the ranges of other programs' virtual servers.
	Others []netip.Prefix
	// DrainTimeout is how long IPVS may keep its connections, or 0 for as long as they last.
	DrainTimeout time.Duration
}

// schedulers has those of IPVS that have an equal here. kube-proxy gives every endpoint the same weight, and has
// mh hash the port too.
var schedulers = map[string]rules.Balance{"rr": rules.RoundRobin, "wrr": rules.RoundRobin, "sh": rules.SourceHash, "mh": rules.FlowHash}

// resolveIPVS follows resolveNodePorts and resolveMode.
func (r *resolver) resolveIPVS() {
	r.check(r.IPVS.DrainTimeout >= 0, "ipvs-drain-timeout", r.IPVS.DrainTimeout, "0 or more")
	for _, text := range r.Effective.IPVS.ExcludeCIDRs {
		cidr, ok := apiaddr.ParseCIDR(text)
		r.check(ok || !r.Settings.AsIPVS, "ipvs-exclude-cidrs", text, "CIDRs")
		r.IPVS.Others = append(r.IPVS.Others, cidr)
	}
	if !r.Settings.AsIPVS {
		return
	}
	s := &r.Settings
	s.LocalhostNodePorts = false
	if len(r.Effective.NodePortAddresses) == 0 {
		s.NodePortCIDRs = everyAddress()
	}
}

func (r *resolver) resolveBalance() {
	s := &r.Settings
	if r.balance != "" {
		var ok bool
		s.Balance, ok = annotation.ParseBalance(r.balance)
		r.check(ok, "balance", r.balance, annotation.BalanceNames)
		return
	}
	if !r.Settings.AsIPVS {
		return
	}
	scheduler := cmp.Or(r.Effective.IPVS.Scheduler, "rr")
	balance, known := schedulers[scheduler]
	if !known {
		balance = rules.RoundRobin
		r.Warnings = append(r.Warnings, fmt.Sprintf("wakeproxy has nothing like the IPVS scheduler %.40q, and balances by round-robin; --balance chooses another way", scheduler))
	}
	s.Balance = balance
}
