package handshake

import (
	"net/netip"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// queueLength is more packets than the queue's socket has room for.
	queueLength = 1 << 17
	// copied is enough for the most that a client may send at once.
	copied = widestWindow + 256
)

// kernel is all the I/O of a Table.
type kernel interface {
	listen(decide func(netfilter.Packet) netfilter.Verdict)
	close()

	// trySending is toClient for a caller that can do without the segment. Any other may be lost, as on a network.
	trySending(*tcp.Segment) error
	toClient(*tcp.Segment)
	// toPod sends a segment in the client's name, through the entry of a joined connection.
	toPod(s *tcp.Segment, pod netip.Addr)

	find(from, to netip.AddrPort) (conntrack.Flow, bool, error)
	removeFlow(conntrack.Flow) error
	join(flow conntrack.Flow, offset uint32) error
	addRecord(conntrack.Record) error
	removeRecord(conntrack.Record) error
	records() ([]conntrack.Record, error)
}

// sockets are the real kernel.
type sockets struct {
	queue *netfilter.Queue
	flows conntrack.Finder
	// The mark on the packets to clients has the rules track them in the records' zone.
	toClients, toPods tcp.Sender
}

func openSockets(queue uint16, mark uint32) (*sockets, error) {
	q, err := netfilter.OpenQueue(queue, queueLength, copied)
	if err != nil {
		return nil, err
	}
	k := &sockets{queue: q, toClients: tcp.Sender{Mark: mark}}
	k.flows.Open()
	return k, nil
}

func (k *sockets) close() {
	_ = k.queue.Close()
	k.flows.Close()
	k.toClients.Close()
	k.toPods.Close()
}

func (k *sockets) listen(decide func(netfilter.Packet) netfilter.Verdict) {
	k.queue.Listen(func(p netfilter.Packet) {
		if err := k.queue.Give([]netfilter.Verdict{decide(p)}); err != nil {
			klog.V(2).InfoS("Could not give a verdict on a packet of a waiting connection", "err", err)
		}
	}, func(netfilter.Receipt) {})
}

func (k *sockets) trySending(s *tcp.Segment) error      { return k.toClients.Send(s, s.To.Addr()) }
func (k *sockets) toClient(s *tcp.Segment)              { logLoss(k.trySending(s)) }
func (k *sockets) toPod(s *tcp.Segment, pod netip.Addr) { logLoss(k.toPods.Send(s, pod)) }

func logLoss(err error) {
	if err != nil {
		klog.V(2).InfoS("A packet of a waiting connection was lost", "err", err)
	}
}

func (k *sockets) find(from, to netip.AddrPort) (conntrack.Flow, bool, error) {
	return k.flows.Find(from, rules.AddressOf(rules.TCP, to))
}

func (k *sockets) removeFlow(f conntrack.Flow) error          { return k.flows.Remove(f) }
func (k *sockets) join(f conntrack.Flow, offset uint32) error { return k.flows.Join(f, offset) }
func (k *sockets) addRecord(r conntrack.Record) error         { return k.flows.AddRecord(r) }
func (k *sockets) removeRecord(r conntrack.Record) error      { return k.flows.RemoveRecord(r) }
func (k *sockets) records() ([]conntrack.Record, error)       { return conntrack.Records() }
