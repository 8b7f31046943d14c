package ipvs

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// kube-proxy's ipsets, by their names without the prefix. Other programs use that prefix too.
const boundSet = "IPVS-IPS"

var (
	// frontendSets have an address, a protocol and a port for each virtual server.
	frontendSets = []string{"CLUSTER-IP", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL", "LOAD-BALANCER", "NODE-PORT-SCTP-HASH"}
	// nodePortSets have only ports.
	nodePortSets = map[string]rules.Protocol{"NODE-PORT-TCP": rules.TCP, "NODE-PORT-UDP": rules.UDP}
	otherSets    = []string{
		boundSet, "LOOP-BACK", "HEALTH-CHECK-NODE-PORT",
		"LOAD-BALANCER-LOCAL", "LOAD-BALANCER-FW", "LOAD-BALANCER-SOURCE-IP", "LOAD-BALANCER-SOURCE-CIDR",
		"NODE-PORT-LOCAL-TCP", "NODE-PORT-LOCAL-UDP", "NODE-PORT-LOCAL-SCTP-HASH",
	}
)

func setName(name string, f rules.Family) string {
	const longest = 31
	name = [...]string{"KUBE-", "KUBE-6-"}[f] + name
	return name[:min(len(name), longest)]
}

// The numbers of linux/netfilter/ipset/ip_set.h. vishvananda/netlink speaks this protocol too, but logs a line for each
// attribute that it does not know, which is two for every listing.
const (
	msgDestroy = netfilter.Type(unix.NFNL_SUBSYS_IPSET<<8 | 3)
	msgList    = netfilter.Type(unix.NFNL_SUBSYS_IPSET<<8 | 7)

	attrVersion, attrName, attrEntries = 1, 2, 8
	attrIP, attrPort, attrProtocol     = 1, 4, 7
	version                            = 6

	errInUse = unix.Errno(4100)
)

// ask sends a request about one set.
func ask(kind netfilter.Type, flags uint16, set string, reply func(netfilter.Message)) error {
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	var request netfilter.Buffer
	start := request.Begin(kind, flags, unix.AF_INET, 0)
	request.Bytes(attrVersion, []byte{version})
	request.Text(attrName, set)
	request.End(start)
	return conn.Do(request, reply)
}

// entriesOf returns none for a set that does not exist. What its entries lack is zero.
func entriesOf(set string) (entries []rules.Address, err error) {
	err = ask(msgList, unix.NLM_F_DUMP, set, func(m netfilter.Message) {
		for _, e := range m.Attrs().Get(attrEntries).All() {
			at := rules.Address{Protocol: rules.Protocol(e.Get(attrProtocol).Uint()), Port: uint16(e.Get(attrPort).Uint())}
			for _, ip := range e.Get(attrIP).All() {
				at.IP, _ = netip.AddrFromSlice(ip)
			}
			entries = append(entries, at)
		}
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("reading ipset %s: %w", set, err)
	}
	return entries, nil
}

// listedFrontends returns the addresses and NodePorts that kube-proxy has made virtual servers for.
func listedFrontends() (map[rules.Address]bool, error) {
	listed := map[rules.Address]bool{}
	for _, f := range rules.Families {
		for _, name := range slices.AppendSeq(slices.Clone(frontendSets), maps.Keys(nodePortSets)) {
			entries, err := entriesOf(setName(name, f))
			if err != nil {
				return nil, err
			}
			for _, at := range entries {
				if protocol, onlyPorts := nodePortSets[name]; onlyPorts {
					at = rules.Address{IP: f.Unspecified(), Protocol: protocol, Port: at.Port}
				}
				listed[at] = true
			}
		}
	}
	return listed, nil
}

// RemoveSets reports whether there were any. One that a rule names cannot go, so the chains must go first.
func RemoveSets() (removed bool, failed error) {
	// The kernel lets go of a set a moment after its rule has been deleted.
	deadline := time.Now().Add(5 * time.Second)
	for _, f := range rules.Families {
		for _, name := range slices.AppendSeq(slices.Concat(frontendSets, otherSets), maps.Keys(nodePortSets)) {
			set := setName(name, f)
			err := ask(msgDestroy, unix.NLM_F_ACK, set, nil)
			for errors.Is(err, errInUse) && time.Now().Before(deadline) {
				time.Sleep(50 * time.Millisecond)
				err = ask(msgDestroy, unix.NLM_F_ACK, set, nil)
			}
			removed = removed || err == nil
			if err != nil && !errors.Is(err, unix.ENOENT) {
				failed = errors.Join(failed, fmt.Errorf("removing ipset %s: %w", set, err))
			}
		}
	}
	return removed, failed
}
