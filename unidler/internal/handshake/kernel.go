package handshake

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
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
	// sendBuffer leaves room beside the answers to forged addresses, which wait for a neighbour that does not exist.
	sendBuffer = 16 << 20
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
	toClients, toPods rawSender
}

func openSockets(queue uint16, mark uint32) (*sockets, error) {
	q, err := netfilter.OpenQueue(queue, queueLength, copied)
	if err != nil {
		return nil, err
	}
	k := &sockets{queue: q, toClients: rawSender{mark: mark}}
	k.flows.Open()
	return k, nil
}

func (k *sockets) close() {
	_ = k.queue.Close()
	k.flows.Close()
	k.toClients.close()
	k.toPods.close()
}

func (k *sockets) listen(decide func(netfilter.Packet) netfilter.Verdict) {
	k.queue.Listen(func(p netfilter.Packet) {
		if err := k.queue.Give([]netfilter.Verdict{decide(p)}); err != nil {
			klog.V(2).InfoS("Could not give a verdict on a packet of a waiting connection", "err", err)
		}
	}, func(netfilter.Receipt) {})
}

func (k *sockets) trySending(s *tcp.Segment) error      { return k.toClients.send(s, s.To.Addr()) }
func (k *sockets) toClient(s *tcp.Segment)              { logLoss(k.trySending(s)) }
func (k *sockets) toPod(s *tcp.Segment, pod netip.Addr) { logLoss(k.toPods.send(s, pod)) }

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

// A rawSender sends segments from any address. It opens a family's socket when it first needs that.
type rawSender struct {
	mark    uint32
	sockets map[rules.Family]int
}

func openRaw(f rules.Family) (int, error) {
	domain := [...]int{rules.IPv4: unix.AF_INET, rules.IPv6: unix.AF_INET6}[f]
	socket, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_RAW)
	if err != nil {
		return 0, fmt.Errorf("opening a raw socket, which needs the capability NET_RAW: %w", err)
	}
	return socket, nil
}

func (r *rawSender) socket(f rules.Family) (int, error) {
	if socket, isOpen := r.sockets[f]; isOpen {
		return socket, nil
	}
	socket, err := openRaw(f)
	if err != nil {
		return 0, err
	}
	err = errors.Join(
		unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_MARK, int(r.mark)),
		unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBuffer))
	if f == rules.IPv6 {
		err = errors.Join(err, unix.SetsockoptInt(socket, unix.SOL_IPV6, unix.IPV6_FREEBIND, 1))
	}
	if err != nil {
		return 0, errors.Join(fmt.Errorf("setting up a raw socket: %w", err), unix.Close(socket))
	}
	if r.sockets == nil {
		r.sockets = map[rules.Family]int{}
	}
	r.sockets[f] = socket
	return socket, nil
}

// send takes the route to an address. It names the source as well, for the routing rules that go by that.
func (r *rawSender) send(s *tcp.Segment, via netip.Addr) error {
	socket, err := r.socket(rules.FamilyOf(via))
	if err != nil {
		return err
	}
	if via.Is4() {
		err = unix.Sendmsg(socket, s.Packet(), unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: s.From.Addr().As4()}), &unix.SockaddrInet4{Addr: via.As4()}, 0)
	} else {
		err = unix.Sendmsg(socket, s.Packet(), unix.PktInfo6(&unix.Inet6Pktinfo{Addr: s.From.Addr().As16()}), &unix.SockaddrInet6{Addr: via.As16()}, 0)
	}
	if err != nil {
		return fmt.Errorf("sending a packet to %s: %w", via, err)
	}
	return nil
}

func (r *rawSender) close() {
	for _, socket := range r.sockets {
		_ = unix.Close(socket)
	}
}
