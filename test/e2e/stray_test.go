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
// of the senders has some bits of its sequence number flipped, so TCP has to send it again.
func (all connections) echoOneStraySegment(t *testing.T, flipped uint32, senders ...*lab.Host) (err error) {
	// The chain comes before conntrack. A connection's byte is its index, and follows a TCP header with timestamps.
	script := "table inet stray { chain output { type filter hook output priority raw;\n"
	for i := range all {
		script += fmt.Sprintf("tcp flags & psh == psh @th,256,8 %d limit rate 1/hour burst 1 packets counter tcp sequence set tcp sequence ^ %#x\n", i, flipped)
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
			// One of these moves a segment 1 GiB ahead of its connection's window, and the other 1 GiB behind it.
			for _, flipped := range []uint32{0b01 << 30, 0b11 << 30} {
				if err := all.echoOneStraySegment(t, flipped, senders...); err != nil {
					t.Fatalf("a %s with the bits %#x flipped: %v", what, flipped, err)
				}
			}
		}
		lab.Must(t, all.echo())
	})
}
