package iptables

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/connections"
)

// A port's counter is a chain of one rule. Writing a chain resets its counts, and nothing about a Service changes this one.
const (
	counterKind = "N"
	counterRule = "-j RETURN"
)

// countedIn has the table that sees each kind of connection: only one that was not translated gets as far in filter.
var countedIn = [...]tableID{connections.New: nat, connections.Refused: filter}

// readTimeout leaves time to answer with the other metrics, within the 10 s that Prometheus waits by default.
const readTimeout = 8 * time.Second

// A counterID is the chain that has a port's count in each of those tables.
type counterID struct {
	family rules.Family
	chain  string
}

func countersOf(owner rules.Name, p *rules.Port) []counterID {
	return []counterID{{p.Family, chainName(counterKind, owner, p, "")}}
}

func (l portLayout) countConnections(f rules.Frontend) {
	if l.node.CountConnections {
		l.leadAllowed(f, counting, "-j "+l.ownChain(counterKind, "", func(portLayout) []string { return []string{counterRule} }))
	}
}

func isCounter(chain string) bool { return strings.HasPrefix(chain, prefix+counterKind+"-") }

// sparingCounters returns the chains to write, without the counters that are already there.
func sparingCounters(write map[string][]string, found snapshot) map[string][]string {
	write = maps.Clone(write)
	maps.DeleteFunc(write, func(name string, body []string) bool {
		return isCounter(name) && slices.Equal(found.chains[name], body)
	})
	return write
}

func (b *Backend) readCounters(wanted iter.Seq[counterID]) (connections.Reading[counterID], error) {
	if b.variant == nft {
		return readNFTCounters(wanted)
	}
	return b.readLegacyCounters()
}

// readNFTCounters asks the kernel for each chain by name, which unlike a listing no commit can disturb.
func readNFTCounters(wanted iter.Seq[counterID]) (connections.Reading[counterID], error) {
	reading := connections.NewReading[counterID]()
	conn, err := netfilter.Dial()
	if err != nil {
		return reading, err
	}
	defer conn.Close()
	for id := range wanted {
		for kind, table := range countedIn {
			err := conn.Dump(unix.NFT_MSG_GETRULE, id.family.Netfilter(), table.String(), id.chain, func(rule netfilter.Attrs) {
				reading[kind][id] = expression(rule, "counter").Get(unix.NFTA_COUNTER_PACKETS).Uint()
			})
			if err != nil {
				return reading, fmt.Errorf("reading chain %s of %s table %s: %w", id.chain, id.family, table, err)
			}
		}
	}
	return reading, nil
}

func (b *Backend) readLegacyCounters() (connections.Reading[counterID], error) {
	ctx, cancel := context.WithTimeout(context.Background(), readTimeout)
	defer cancel()
	reading := connections.NewReading[counterID]()
	for f, t := range b.tools {
		for kind, table := range countedIn {
			text, _, err := t.print(ctx, table.String(), "--counters")
			if err != nil {
				return reading, err
			}
			for line := range strings.Lines(text) {
				var packets, bytes uint64
				var chain string
				if !strings.HasSuffix(line, counterRule+"\n") {
					continue
				}
				if _, err := fmt.Sscanf(line, "[%d:%d] -A %s", &packets, &bytes, &chain); err == nil && isCounter(chain) {
					reading[kind][counterID{f, chain}] = packets
				}
			}
		}
	}
	return reading, nil
}
