package e2e

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// echoOneStraySegment sends a byte on each connection and waits for its echo. The first segment with that byte to leave one
// of the senders gets another sequence number, so TCP has to send it again.
func (all connections) echoOneStraySegment(t *testing.T, sequence uint32, senders ...*lab.Host) (err error) {
	// The chain comes before conntrack. A connection's byte is its index, and follows a TCP header with timestamps.
	script := "table inet stray { chain output { type filter hook output priority raw;\n"
	for i := range all {
		script += fmt.Sprintf("tcp flags & psh == psh @th,256,8 %d limit rate 1/hour burst 1 packets counter tcp sequence set %d\n", i, sequence)
	}
	for _, h := range senders {
		h.Feed(t, script+"}\n}\n", "nft", "-f", "-")
	}
	for i, conn := range all {
		lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
		_, failure := conn.Write([]byte{byte(i)})
		err = errors.Join(err, failure)
	}
	for _, conn := range all {
		_, failure := io.ReadFull(conn, make([]byte, 1))
		err = errors.Join(err, failure)
	}
	strays := 0
	for _, h := range senders {
		strays += strings.Count(h.Run(t, "nft", "list table inet stray"), "counter packets 1 ")
		h.Run(t, "nft", "delete table inet stray")
	}
	return errors.Join(err, lab.Equal("the number of stray segments", strays, len(all)))
}

func TestASegmentOutsideTheWindowResetsNothing(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0]
		p.Start(t, node.Host, lab.NewManifests(t, exposed.With(here1)))
		// Only the first is not masqueraded.
		all := slices.Concat(connect(t, n.Pod(), clusterIP, here1), connect(t, n.Node(), clusterIP, here1),
			connect(t, n.Pod(), nodePort, here1), connect(t, n.Out(), nodePort, here1), connect(t, n.Out(), balancerIP, here1))
		for what, senders := range map[string][]*lab.Host{"request": {node.Pod, node.Host, n.Outside}, "reply": {node.Endpoints}} {
			// These are half of all numbers apart, so one is ahead of a connection's window and the other behind it.
			for _, sequence := range []uint32{1000, 1000 + 1<<31} {
				if err := all.echoOneStraySegment(t, sequence, senders...); err != nil {
					t.Fatalf("a %s with the sequence number %d: %v", what, sequence, err)
				}
			}
		}
		lab.Must(t, all.echo())
	})
}
