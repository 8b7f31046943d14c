package e2e

import (
	"fmt"
	"math/rand/v2"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// generate returns random Services, and probes of their addresses.
func generate(seed uint64) (services []lab.Service, probes []probe) {
	r := rand.New(rand.NewPCG(seed, 0))
	pick := func(choices ...string) string { return choices[r.IntN(len(choices))] }
	for i := range 6 {
		s := lab.Service{
			Name: fmt.Sprintf("s%d-%d", seed, i), IP: fmt.Sprintf("10.96.%d.%d", 10+seed, 1+i), NodePort: int32(30000 + 10*int(seed) + i),
			ExternalIP: fmt.Sprint("198.51.100.", 20*int(seed)+1+i), Balancer: fmt.Sprint("198.51.100.", 20*int(seed)+11+i),
			InternalLocal: r.IntN(3) == 0, ExternalLocal: r.IntN(2) == 0,
		}
		hinted := r.IntN(3)
		for j := range r.IntN(5) {
			e := fmt.Sprintf("10.244.%d.%d %s %s", 1+r.IntN(2), 10+j, pick("", "", "", "unready", "terminating", "gone"), pick("", "", "port=8081", "slice=b"))
			if hinted > 0 && r.IntN(8) > 0 {
				e += pick(" zone=a", " zone=b")
			}
			if hinted > 1 {
				e += pick(" node=node1", " node=node2")
			}
			s.Endpoints = append(s.Endpoints, e)
		}
		// With no usable endpoint, kube-proxy's iptables mode refuses clients outside the ranges too.
		if ranges := pick("", "192.168.10.100/32", "10.244.0.0/16"); ranges != "" {
			s.Ranges, s.Endpoints = []string{ranges}, append(s.Endpoints, "10.244.2.20 terminating")
		}
		services = append(services, s)
		for _, address := range []string{s.IP + ":80", s.ExternalIP + ":80", s.Balancer + ":80", fmt.Sprint("192.168.10.11:", s.NodePort)} {
			for _, client := range []string{"pod", "node", "outside"} {
				probes = append(probes, probe{client, rules.Protocols[r.IntN(3)], lab.Twins(address)[r.IntN(2)]})
			}
		}
	}
	return services, probes
}
