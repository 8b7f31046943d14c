package main

import (
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// This file measures connections that have waited with a finished handshake.

// roundTrip is the median time in which an open connection through a Service echoes.
func (w waker) roundTrip() time.Duration {
	s := w.sleeper(899, annotation.Unidle, "false")
	w.Put(w.t, s.With("10.244.1.10"))
	defer w.Delete(w.t, s)
	lab.Eventually(w.t, func() error { return w.network.Pod().Try(lab.TCP, lab.At(s.IP+":80")).Is(lab.Answered) })
	conn := w.dial(s)
	defer conn.Close()
	lab.Must(w.t, lab.Greeting(conn).Is(lab.Answered))
	return timed(50_000, func(int) time.Duration {
		start := time.Now()
		lab.Must(w.t, lab.Ping(conn))
		return time.Since(start)
	})
}

// burst returns the median time of a connect while the Service sleeps, and how long it takes to serve all after its wake.
func (w waker) burst(way string, count int) (connect, all time.Duration) {
	s := w.sleeper(1000+int(w.newPods.Add(1)), annotation.Hold, way)
	w.Put(w.t, s)
	defer w.Delete(w.t, s)
	w.awaitWaiting(s, 0)
	conns := make([]net.Conn, count)
	connect = timed(count, func(i int) time.Duration {
		start := time.Now()
		conns[i] = w.dial(s)
		return time.Since(start)
	})
	w.awaitWaiting(s, count)
	w.Put(w.t, s.With("10.244.1.10"))
	start := time.Now()
	for _, conn := range conns {
		defer conn.Close()
		lab.Must(w.t, lab.Greeting(conn).Is(lab.Answered))
	}
	return connect, time.Since(start)
}

// waitedAndOrdinary returns both ends of a connection that was held, and then of one that was not. The pod has a tcp_rmem
// of its own, unless that is "".
func (w waker) waitedAndOrdinary(way, podBuffers string) (clients, servers [2]net.Conn) {
	pods := w.network.Nodes[0].Endpoints
	if podBuffers != "" {
		defer pods.Sysctl(w.t, "ipv4/tcp_rmem", strings.TrimSpace(pods.Read(w.t, "/proc/sys/net/ipv4/tcp_rmem")))
		pods.Sysctl(w.t, "ipv4/tcp_rmem", podBuffers)
	}
	s := w.sleeper(1000+int(w.newPods.Add(1)), annotation.Hold, way)
	l := pods.Listen(w.t, ":7000")
	defer l.Close()
	w.Put(w.t, s)
	w.awaitWaiting(s, 0)
	for i := range clients {
		clients[i] = w.dial(s)
		w.Put(w.t, s.With("10.244.1.10 port=7000"))
		var err error
		servers[i], err = l.Accept()
		lab.Must(w.t, err)
	}
	return clients, servers
}

// throughput sends for some seconds, closes both ends, and returns the Mbit/s.
func (w waker) throughput(from, to net.Conn) float64 {
	const period = 5 * time.Second
	defer from.Close()
	defer to.Close()
	go func() {
		chunk := make([]byte, 1<<20)
		for err := from.SetDeadline(time.Now().Add(2 * period)); err == nil; {
			_, err = from.Write(chunk)
		}
	}()
	lab.Must(w.t, to.SetDeadline(time.Now().Add(period)))
	// The wrappers keep the copy to this buffer.
	received, _ := io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{to}, make([]byte, 1<<20))
	return float64(8*received) / period.Seconds() / 1e6
}

func (w waker) compareThroughput(title, way, podBuffers string, upload bool) {
	progress(w.t, "throughput: %s", title)
	from, to := w.waitedAndOrdinary(way, podBuffers)
	if !upload {
		from, to = to, from
	}
	waited := w.throughput(from[0], to[0])
	ordinary := w.throughput(from[1], to[1])
	row(title, fmt.Sprintf("%.0f Mbit/s", waited), fmt.Sprintf("one that never waited, %.0f Mbit/s", ordinary), fmt.Sprintf("%.2f×", waited/ordinary))
}

// delay holds up all that a client receives. Not every kernel has netem, so a queue keeps the packets.
func (w waker) delay(client lab.Client, by time.Duration) (end func()) {
	const number, length = 77, 1 << 16
	var queue *netfilter.Queue
	var err error
	client.Do(func() { queue, err = netfilter.OpenQueue(number, length, 1) })
	lab.Must(w.t, err)
	type delayed struct {
		id  uint32
		due time.Time
	}
	line := make(chan delayed, length)
	go func() {
		defer close(line)
		queue.Listen(func(p netfilter.Packet) { line <- delayed{p.ID, time.Now().Add(by)} }, func(netfilter.Receipt) {})
	}()
	go func() {
		for p := range line {
			time.Sleep(time.Until(p.due))
			_ = queue.Give([]netfilter.Verdict{{ID: p.id}}) // it fails only once the queue is closed
		}
	}()
	rule := func(verb string) {
		client.Run(w.t, "iptables-nft", verb, "INPUT", "-j", "NFQUEUE", "--queue-num", fmt.Sprint(number))
	}
	rule("-A")
	return func() {
		rule("-D")
		_ = queue.Close()
	}
}

func (w waker) throughputs() {
	w.compareThroughput("upload on a relayed connection", "relay", "", true)
	w.compareThroughput("upload on a joined connection", "packet", "", true)
	defer w.delay(w.network.Pod(), 50*time.Millisecond)()
	w.compareThroughput("with 50 ms of delay, a download on a joined connection", "packet", "", false)
	w.compareThroughput("with 50 ms of delay, an upload", "packet", "", true)
	w.compareThroughput("the same, to a pod whose tcp_rmem ends at 6 MiB", "packet", "4096 131072 6291456", true)
	w.compareThroughput("the same, at 256 MiB", "packet", "4096 131072 268435456", true)
}
