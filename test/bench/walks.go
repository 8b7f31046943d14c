package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// walks measures the two things for which the kernel goes through its whole conntrack table: cleaning up after
// a change, and finding use. The table is filled with flows that belong to no Service.
func walks(t *lab.Script) {
	const sleepers = 200
	s := plain(maxForKubeProxy, 10)
	c := s.cluster(t)
	header("Reading conntrack, at "+s.name+" with nftables", "the table", "CPU for a lone change, to a Service that the node does not use", "to one that it uses",
		fmt.Sprintf("finding the use of %d Services", sleepers))
	for _, table := range []struct {
		name     string
		protocol rules.Protocol
		flows    int
	}{{"nearly empty", lab.UDP, 0}, {"200,000 UDP flows", lab.UDP, 200_000}, {"200,000 TCP flows", lab.TCP, 200_000}} {
		t.Scope(func(t *lab.Script) {
			tr := begin(t, c, lab.NFTables)
			tr.fillConntrack(t, table.protocol, table.flows)
			// One walk accounts for the connections that have timed the start.
			tr.loneChanges(1, tr.used)
			cells := []string{table.name, show(tr.loneChanges(5, unused)), show(tr.loneChanges(5, tr.used))}
			setIdleAfter := func(value *string) {
				patch := lab.JSON(map[string]map[string]map[string]*string{"metadata": {"annotations": {annotation.IdleAfter: value}}})
				for i := range sleepers {
					_, err := c.CoreV1().Services("default").Patch(context.Background(), s.service(i).Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
					lab.Must(t, err)
				}
			}
			setIdleAfter(new("1h"))
			defer setIdleAfter(nil)
			time.Sleep(5 * time.Second)
			row(append(cells, tr.load(func() { time.Sleep(30 * time.Second) }))...)
			tr.network.Nodes[0].Run(t, "conntrack", "--flush")
		})
	}
}

// fillConntrack makes flows straight to a pod. The table's size is the whole machine's, and is left as it is.
func (tr *trial) fillConntrack(t lab.T, protocol rules.Protocol, flows int) {
	progress(t, "making %d flows", flows)
	node := tr.network.Nodes[0]
	for _, timeout := range []string{"udp_timeout", "tcp_timeout_close", "tcp_timeout_time_wait"} {
		node.Sysctl(t, "netfilter/nf_conntrack_"+timeout, "600")
	}
	node.Pod.Do(func() {
		for i := range flows {
			conn, err := net.Dial(protocol.String(), lab.Bulk(lab.BulkCIDR, 1+i)+":8080")
			lab.Must(t, err)
			if tcp, isTCP := conn.(*net.TCPConn); isTCP {
				err = tcp.SetLinger(0)
			} else {
				_, err = conn.Write(nil)
			}
			lab.Must(t, errors.Join(err, conn.Close()))
		}
	})
	var found int
	_, err := fmt.Sscan(node.Run(t, "conntrack", "--count"), &found)
	lab.Must(t, err)
	lab.Must(t, lab.Equal(fmt.Sprintf("whether the table's %d flows are enough", found), found >= flows, true))
}
