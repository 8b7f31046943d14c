// Command demo runs the real agent on examples/demo, in private network namespaces, and shows what
// becomes of real connections. It fails if any of them goes wrong.
package main

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func main() { lab.Run(func(s *lab.Script) { demo(s) }) }

func demo(t lab.T) {
	n, dir := lab.NewNetwork(t), t.TempDir()
	lab.Must(t, os.CopyFS(dir, os.DirFS(filepath.Join(lab.Root(), "examples", "demo"))))
	manifests := lab.Manifests(dir)
	fmt.Println("Two nodes, their pods and a client are running in private network namespaces.")
	fmt.Println("On node1: wakeproxy --manifests examples/demo")
	agent := lab.NFTables.Start(t, n.Nodes[0].Host, manifests)
	pod := n.Pod().Waiting(10 * time.Second)

	spread := func(to string, count, endpoints int) {
		shares := map[netip.AddrPort]int{}
		for range count {
			r := pod.Try(lab.TCP, lab.At(to))
			lab.Must(t, r.Is(lab.Answered))
			shares[r.Server]++
		}
		for _, e := range slices.SortedFunc(maps.Keys(shares), netip.AddrPort.Compare) {
			fmt.Printf("   %-17s %3d %s\n", e, shares[e], strings.Repeat("#", shares[e]*45/count))
		}
		lab.Must(t, lab.Equal("the number of endpoints that answered", len(shares), endpoints))
	}
	fmt.Println("\n1. A pod makes 300 connections to web, which has three ready endpoints and one that is not.")
	spread("10.96.0.10:80", 300, 3)
	fmt.Println("\n2. It makes 100 to sticky, which has three endpoints and ClientIP affinity.")
	spread("10.96.0.11:80", 100, 1)

	show := func(r lab.Result, want lab.Outcome) {
		fmt.Println("  ", r)
		lab.Must(t, r.Is(want))
	}
	fmt.Println("\n3. A client outside connects to web's NodePort, and is masqueraded.")
	show(n.Out().Patient().Try(lab.TCP, lab.At("192.168.10.11:30080")), lab.Answered)
	fmt.Println("\n4. The pod connects to empty, which has no endpoints.")
	show(pod.Try(lab.TCP, lab.At("10.96.0.12:80")), lab.Refused)

	hold := func(protocol rules.Protocol, s lab.Service) {
		start, result := time.Now(), pod.Start(protocol, lab.At(s.IP+":80"))
		agent.AwaitMetric(t, `wakeproxy_hold_waiting{namespace="default",service="`+s.Name+`"}`, 1)
		fmt.Println("   It is held. In a cluster the controller would now start a pod; here a slice comes in a second.")
		time.Sleep(time.Second)
		manifests.Write(t, s.Name+"-pod.json", lab.JSON(s.With("10.244.1.30").Slices()[0]))
		r := <-result
		fmt.Printf("   After %.2f s:", time.Since(start).Seconds())
		show(r, lab.Answered)
	}
	fmt.Println("\n5. It connects to sleepy, which has no endpoints either, but has opted in.")
	hold(lab.TCP, lab.Service{Name: "sleepy", IP: "10.96.0.13", Only: "IPv4"})

	fmt.Println("\n6. It sends a datagram to another such Service. That waits in the kernel, and keeps its source.")
	dns := lab.Service{Name: "dns", IP: "10.96.0.14", Only: "IPv4"}.Annotated("wakeproxy.io/unidle", "true")
	manifests.Put(t, dns)
	agent.AwaitRules(t, "default/dns")
	if strings.Contains(agent.Log(), "cannot be held") {
		fmt.Println("   This kernel has no packet queue, so that cannot be shown here.")
	} else {
		hold(lab.UDP, dns)
	}
	fmt.Println("\nTo see the rules: go run ./cmd/wakeproxy render -f examples/demo")
}
