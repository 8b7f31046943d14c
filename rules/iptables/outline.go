package iptables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A snapshot is a table as it was read.
type snapshot struct {
	chains listing
	// outline is set if it came straight from the kernel. Each rule is then only its jump to a
	// chain, or empty.
	outline bool
	// handles has, in an outline of the nft variant, the kernel's number for each rule.
	handles map[string][]uint64
}

// outline reads a table without iptables-save. That is far cheaper, and in the nft variant it works
// when another program has written rules that iptables cannot print, or never stops writing.
func (t tool) outline(table string) (s snapshot, err error) {
	s = snapshot{listing{}, true, map[string][]uint64{}}
	if t.variant == nft {
		err = s.readNFT(t.family, table)
	} else if t.mayHave(table) {
		err = s.readLegacy(t.family, table)
	}
	if err != nil {
		return s, fmt.Errorf("reading %s table %s: %w", t.name, table, err)
	}
	return s, nil
}

func (s snapshot) readNFT(f rules.Family, table string) error {
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	// A chain that the listing misses is found by its rules, unless it is empty.
	chains, err := conn.Chains(f.Netfilter(), table)
	for name := range chains {
		s.chains[name] = []string{}
	}
	return errors.Join(err, conn.Dump(unix.NFT_MSG_GETRULE, f.Netfilter(), table, "", func(a netfilter.Attrs) {
		var jump string
		verdict := expression(a, "immediate").Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
		if to := verdict.Get(unix.NFTA_VERDICT_CHAIN); to != nil {
			jump = "-j " + to.Text()
		}
		chain := a.Get(unix.NFTA_RULE_CHAIN).Text()
		s.chains[chain] = append(s.chains[chain], jump)
		s.handles[chain] = append(s.handles[chain], a.Get(unix.NFTA_RULE_HANDLE).Uint())
	}))
}

// expression returns the data of a rule's last expression of some name, or nil.
func expression(rule netfilter.Attrs, name string) (data netfilter.Attrs) {
	for _, e := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).All() {
		if e.Get(unix.NFTA_EXPR_NAME).Text() == name {
			data = e.Get(unix.NFTA_EXPR_DATA)
		}
	}
	return data
}

// deleteRules deletes rules of the nft variant by their handles.
func (t tool) deleteRules(table string, handles map[string][]uint64) error {
	if len(handles) == 0 {
		return nil
	}
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	var b netfilter.Buffer
	var last int
	b.BeginBatch()
	for chain := range handles {
		for _, handle := range handles[chain] {
			last = b.Begin(netfilter.Nftables(unix.NFT_MSG_DELRULE), 0, t.family.Netfilter(), 0)
			b.Text(unix.NFTA_RULE_TABLE, table)
			b.Text(unix.NFTA_RULE_CHAIN, chain)
			b.Uint64(unix.NFTA_RULE_HANDLE, handle)
			b.End(last)
		}
	}
	b.EndBatch(last)
	if err := conn.Do(b, nil); err != nil {
		return fmt.Errorf("deleting jumps from %s table %s: %w", t.name, table, err)
	}
	return nil
}

// The numbers and layouts of linux/netfilter_ipv4/ip_tables.h, and of its twin for IPv6.
const (
	getInfo, getEntries                        = 64, 65
	infoHooks, infoStarts, infoCount, infoSize = 32, 36, 76, 80 // in struct ipt_getinfo
	infoLen, entriesSize, entriesLen           = 84, 32, 40     // the last two in struct ipt_get_entries
	targetName, targetData                     = 2, 32          // in struct xt_entry_target
	chainHead                                  = "ERROR"
)

// askLegacy fills a structure that starts with the table's name.
func askLegacy(f rules.Family, table string, option uintptr, into []byte) error {
	fd, err := unix.Socket([...]int{unix.AF_INET, unix.AF_INET6}[f], unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	copy(into, table)
	size := uint32(len(into))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), [...]uintptr{unix.SOL_IP, unix.SOL_IPV6}[f], option,
		uintptr(unsafe.Pointer(&into[0])), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return errno
	}
	return nil
}

// legacyEntries returns the number of entries in a legacy table, or 0 if it cannot be had.
func legacyEntries(f rules.Family, id tableID) int {
	var info [infoLen]byte
	_ = askLegacy(f, id.String(), getInfo, info[:])
	return int(binary.NativeEndian.Uint32(info[infoCount:]))
}

func (s snapshot) readLegacy(f rules.Family, table string) error {
	word := func(b []byte, at int) int { return int(int32(binary.NativeEndian.Uint32(b[at:]))) }
	var info [infoLen]byte
	if err := askLegacy(f, table, getInfo, info[:]); err != nil {
		return err
	}
	entries := make([]byte, entriesLen+word(info[:], infoSize))
	copy(entries[entriesSize:], info[infoSize:])
	if err := askLegacy(f, table, getEntries, entries); err != nil {
		return err
	}
	entries = entries[entriesLen:]

	// A chain is known by the offset of its first rule, which is what a jump has.
	starts := map[int]string{}
	verdicts := map[string][]int{}
	for hook, name := range builtins {
		if word(info[:], infoHooks)&(1<<hook) != 0 {
			starts[word(info[:], infoStarts+4*hook)] = name
		}
	}
	offsets := [...]int{88, 140}[f] // where an entry has those of its target and of the next entry
	var chain string
	for at := 0; at < len(entries); {
		next := at + int(binary.NativeEndian.Uint16(entries[at+offsets+2:]))
		target := entries[at+int(binary.NativeEndian.Uint16(entries[at+offsets:])) : next]
		if name, ok := starts[at]; ok {
			chain = name
		}
		switch unix.ByteSliceToString(target[targetName:targetData]) {
		case chainHead:
			starts[next] = unix.ByteSliceToString(target[targetData:])
		case "":
			verdicts[chain] = append(verdicts[chain], word(target, targetData))
		default:
			verdicts[chain] = append(verdicts[chain], -1)
		}
		at = next
	}
	for name, body := range verdicts {
		s.chains[name] = []string{}
		for _, verdict := range body[:len(body)-1] { // the last is the chain's policy
			var jump string
			if to := starts[verdict]; to != "" && !slices.Contains(builtins, to) {
				jump = "-j " + to
			}
			s.chains[name] = append(s.chains[name], jump)
		}
	}
	return nil
}
