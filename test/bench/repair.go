package main

import (
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func repair(t *lab.Script) {
	const period = 30 * time.Second
	s := plain(maxForKubeProxy, 10)
	c := s.cluster(t)
	header("Repair, at "+s.name, "back end", "longest of 5, from a flush to an answer", "CPU while another program writes a rule of its own every 50 ms")
	for _, p := range lab.Backends {
		tr := begin(t, c, p)
		node := tr.network.Nodes[0]
		flush, foreign := "nft flush ruleset", "nft add table ip theirs ; delete table ip theirs"
		if p.Mode == "iptables" {
			flush, foreign = "iptables-"+p.Variant+" --wait -t nat -F WAKE-IP", "iptables-"+p.Variant+" --wait -t nat -A THEIRS"
			node.Run(t, "iptables-"+p.Variant, "--wait", "-t", "nat", "-N", "THEIRS")
		}
		var longest time.Duration
		for range 5 {
			node.Run(t, strings.Fields(flush)...)
			longest = max(longest, await(t, tr.network.Pod(), s.address(0), answered))
			settle(tr.agent.CPU)
			time.Sleep(time.Second)
		}
		time.Sleep(4 * time.Second)
		row(p.Name, show(longest), tr.load(func() {
			for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
				node.Run(t, strings.Fields(foreign)...)
			}
		}))
		tr.agent.Kill()
	}
}
