package e2e

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A scenario is objects, and where connections then go. It knows nothing of any back end.
type scenario struct {
	name  string
	flags []string
	// mode limits it to one mode. beyond marks what kube-proxy does not do.
	mode   string
	beyond bool
	steps  []step
}

// A step gives the Services that exist, and a line for each expectation:
//
//	CLIENTS ADDRESSES -> OUTCOME
//
// A client is pod, node or outside, which all go through node1; pod2, on node2; or an address of
// the client outside. An outcome is refused, dropped or untouched, or every endpoint that must
// answer, with "masqueraded" or with the clients that are, as in "masqueraded:node,outside". Each
// line is tried in TCP, UDP and SCTP, over IPv4 and IPv6, unless it ends in [tcp], [v4], [not:PROXY]
// or the like.
type step struct {
	services []lab.Service
	want     string
}

func given(services ...lab.Service) []lab.Service { return services }

func edited(s lab.Service, edit func(*lab.Service)) lab.Service {
	edit(&s)
	return s
}

var (
	externalLocal = edited(exposed, func(s *lab.Service) { s.ExternalLocal = true })
	internalLocal = edited(exposed, func(s *lab.Service) { s.InternalLocal = true })
	itself        = lab.Service{Name: "web", IP: "10.96.0.10", ExternalIP: "192.168.10.11", ExternalLocal: true, NodePort: 30080, Ports: lab.TCPOn(8080)}
	other         = lab.Service{Name: "other", IP: "10.96.0.11"}
)

func guarded(s lab.Service, ranges ...string) lab.Service {
	s.Ranges = ranges
	return s
}

var scenarios = []scenario{
	{name: "policy Cluster", steps: []step{
		{given(exposed.With(here1, there1)), `
			pod,node,outside 10.96.0.10:80 -> 10.244.1.10 10.244.2.10 masqueraded:node,outside
			pod,node,outside 192.168.10.11:30080,198.51.100.1:80,198.51.100.2:80 -> 10.244.1.10 10.244.2.10 masqueraded
			pod,node,outside 198.51.100.1:81,198.51.100.2:81 -> untouched`},
		{given(exposed.With(there1, there2, here2)), `
			pod 10.96.0.10:80 -> 10.244.1.11 10.244.2.10 10.244.2.11`},
	}},
	{name: "no endpoints", steps: []step{
		{given(exposed), refusedEverywhere},
		{given(exposed.With(here1)), `pod 10.96.0.10:80 -> 10.244.1.10`},
		{given(externalLocal.With(here1+" unready", there1+" gone")), refusedEverywhere},
		{given(internalLocal.With(here1 + " unready")), `pod,node,outside 10.96.0.10:80 -> refused`},
		{given(), `pod,node,outside 198.51.100.1:80,198.51.100.2:80 -> untouched`},
	}},
	{name: "internal policy Local", steps: []step{
		{given(internalLocal.With(here1, here2, there1)), `
			pod,node,outside 10.96.0.10:80 -> 10.244.1.10 10.244.1.11 masqueraded:node,outside
			pod,outside 198.51.100.1:80 -> 10.244.1.10 10.244.1.11 10.244.2.10 masqueraded`},
		{given(internalLocal.With(there1)), `
			pod,node,outside 10.96.0.10:80 -> dropped
			outside 192.168.10.11:30080 -> 10.244.2.10 masqueraded`},
	}},
	{name: "external policy Local", steps: []step{
		{given(externalLocal.With(here1, there1)), `
			outside 192.168.10.11:30080,198.51.100.1:80,198.51.100.2:80 -> 10.244.1.10
			pod,node 192.168.10.11:30080,198.51.100.1:80,198.51.100.2:80 -> 10.244.1.10 10.244.2.10 masqueraded:node
			pod,outside 10.96.0.10:80 -> 10.244.1.10 10.244.2.10 masqueraded:outside`},
		{given(externalLocal.With(there1)), `
			outside 192.168.10.11:30080,198.51.100.1:80,198.51.100.2:80 -> dropped
			pod,node 192.168.10.11:30080,198.51.100.1:80,198.51.100.2:80 -> 10.244.2.10 masqueraded:node`},
		{given(exposed.With(there1)), `outside 192.168.10.11:30080,198.51.100.2:80 -> 10.244.2.10 masqueraded`},
	}},
	{name: "terminating endpoints", steps: []step{
		{given(externalLocal.With(here1+" terminating", here2+" gone", there1, there2+" terminating")), `
			pod 10.96.0.10:80 -> 10.244.2.10
			outside 198.51.100.2:80 -> 10.244.1.10`},
		{given(externalLocal.With(here1+" terminating", here2, there1+" unready")), `
			pod 10.96.0.10:80 -> 10.244.1.11
			outside 198.51.100.2:80 -> 10.244.1.11`},
		{given(externalLocal.With(here1+" gone", here2+" unready", there1+" terminating", there2+" terminating")), `
			pod 10.96.0.10:80 -> 10.244.2.10 10.244.2.11
			outside 198.51.100.2:80 -> dropped`},
	}},
	{name: "topology hints", steps: []step{
		{given(web.With(here1+" zone=b", there1+" zone=a", there2+" unready")), `pod 10.96.0.10:80 -> 10.244.2.10`},
		{given(web.With(here1+" zone=b", there1+" zone=a", there2)), `pod 10.96.0.10:80 -> 10.244.1.10 10.244.2.10 10.244.2.11`},
		{given(web.With(here1+" zone=b", there1+" zone=b")), `pod 10.96.0.10:80 -> 10.244.1.10 10.244.2.10`},
		{given(web.With(here1+" zone=a node=node2", here2+" zone=b node=node1")), `pod 10.96.0.10:80 -> 10.244.1.11`},
		{given(web.With(here1+" zone=a node=node2", here2+" zone=b node=node2")), `pod 10.96.0.10:80 -> 10.244.1.10`},
		{given(web.With(here1+" zone=a", here2+" zone=b node=node1")), `pod 10.96.0.10:80 -> 10.244.1.10`},
		{given(web.With(here1+" zone=b terminating", here2+" zone=a terminating")), `pod 10.96.0.10:80 -> 10.244.1.10 10.244.1.11`},
		{given(externalLocal.With(here1+" zone=b", there1+" zone=a")), `
			outside 198.51.100.2:80 -> 10.244.1.10
			pod 198.51.100.2:80 -> 10.244.2.10`},
	}},
	{name: "hairpin", steps: []step{
		{given(externalLocal.With("10.244.1.2")), `pod 10.96.0.10:80,198.51.100.2:80,192.168.10.11:30080 -> 10.244.1.2 masqueraded`},
		{given(web.With("10.244.1.2 nodeless")), `pod 10.96.0.10:80 -> 10.244.1.2 masqueraded`},
		{given(externalLocal.With("10.244.2.2")), `pod2 192.168.10.11:30080 -> 10.244.2.2 masqueraded`},
		{given(web.With("10.244.1.2", here1)), `pod 10.96.0.10:80 -> 10.244.1.2 10.244.1.10`},
	}},
	{name: "endpoints on the host's network", steps: []step{
		{given(web.With("192.168.10.11 on=node1")), `pod,outside 10.96.0.10:80 -> 192.168.10.11`},
		{given(web.With("192.168.10.12 on=node2")), `outside 10.96.0.10:80 -> 192.168.10.12 masqueraded`},
	}},
	{name: "source ranges", steps: []step{
		{given(guarded(exposed, "203.0.113.0/28", " 203.0.113.8/29 ", "10.244.0.0/16").With(here1)), `
			203.0.113.9,pod 198.51.100.2:80 -> 10.244.1.10 masqueraded
			203.0.113.16,node,outside 198.51.100.2:80 -> dropped
			outside 198.51.100.1:80,192.168.10.11:30080 -> 10.244.1.10 masqueraded`},
		{given(guarded(externalLocal, "192.168.10.0/28").With(here1)), `
			node 198.51.100.2:80 -> 10.244.1.10 masqueraded
			pod,outside,203.0.113.9 198.51.100.2:80 -> dropped`},
		{given(guarded(exposed, "0.0.0.0/0").With(here1)), `outside 198.51.100.2:80 -> 10.244.1.10 masqueraded`},
		{given(edited(exposed.With(here1), func(s *lab.Service) {
			s.Edit = func(o *corev1.Service) { o.Spec.LoadBalancerSourceRanges = []string{"203.0.113.0/28"} }
		})), `
			outside 198.51.100.2:80 -> dropped [v4]
			outside 198.51.100.2:80 -> 10.244.1.10 masqueraded [v6]`},
		{given(guarded(exposed, "203.0.113.0/28")), `203.0.113.9 198.51.100.2:80 -> refused`},
	}},
	{name: "source ranges come before a refusal", beyond: true, steps: []step{
		{given(guarded(exposed, "203.0.113.0/28")), `outside 198.51.100.2:80 -> dropped`},
	}},
	{name: "a load balancer that proxies", steps: []step{
		{given(edited(exposed.With(here1), func(s *lab.Service) {
			s.Edit = func(o *corev1.Service) {
				for i := range o.Status.LoadBalancer.Ingress {
					o.Status.LoadBalancer.Ingress[i].IPMode = new(corev1.LoadBalancerIPModeProxy)
				}
			}
		})), `
			pod,node 198.51.100.2:80 -> untouched
			outside 192.168.10.11:30080 -> 10.244.1.10 masqueraded`},
	}},
	{name: "slices", steps: []step{
		{given(web.With(here1, here2+" port=8081")), `pod 10.96.0.10:80 -> 10.244.1.10 10.244.1.11:8081`},
		{given(web.With(there1+" slice=a", there1+" slice=b", there2+" slice=b")), `pod 10.96.0.10:80 -> 10.244.2.10 10.244.2.11`},
		{given(edited(web.With(here1), func(s *lab.Service) {
			s.EditSlice = func(o *discoveryv1.EndpointSlice) {
				o.Endpoints[0].Addresses = append(o.Endpoints[0].Addresses, lab.InFamily(here2, corev1.IPFamily(o.AddressType)))
				o.Ports[1].Name = new("misnamed")
				o.Ports[2].Protocol = new(corev1.ProtocolTCP)
			}
		})), `
			pod 10.96.0.10:80 -> 10.244.1.10 [tcp]
			pod 10.96.0.10:80 -> refused [udp]
			pod 10.96.0.10:80 -> refused [sctp]`},
	}},
	{name: "copies of an endpoint that disagree", beyond: true, steps: []step{ // kube-proxy goes by the order in which it reads them
		{given(web.With(there1+" gone slice=a", there1+" slice=b", there2+" slice=a", there2+" gone slice=b")), `pod 10.96.0.10:80 -> 10.244.2.10 10.244.2.11`},
		{given(web.With(here1+" gone slice=a", here1+" slice=b", here2+" slice=a", here2+" gone slice=b")), `pod 10.96.0.10:80 -> 10.244.1.10 10.244.1.11`},
	}},
	{name: "FQDN slices", steps: []step{
		{given(edited(web.With(here1), func(s *lab.Service) {
			s.EditSlice = func(o *discoveryv1.EndpointSlice) {
				o.AddressType, o.Endpoints[0].Addresses = "FQDN", []string{"db.example.com"}
			}
		})), `pod 10.96.0.10:80 -> refused`},
	}},
	{name: "one family", steps: []step{
		{given(edited(exposed.With(here1), func(s *lab.Service) { s.Only = corev1.IPv6Protocol })), `
			pod 198.51.100.1:80,198.51.100.2:80 -> untouched [v4]
			pod 198.51.100.1:80,198.51.100.2:80 -> 10.244.1.10 masqueraded [v6]`},
	}},
	{name: "Services that are not ours", steps: []step{
		{given(edited(exposed.With(here1), func(s *lab.Service) {
			s.Labels = map[string]string{"service.kubernetes.io/service-proxy-name": "other"}
		})), `
			pod 198.51.100.1:80 -> untouched`},
		{given(exposed.With(here1)), `pod 198.51.100.1:80 -> 10.244.1.10 masqueraded`},
		{given(lab.Service{Name: "headless", IP: "None", Only: corev1.IPv4Protocol, ExternalIP: "198.51.100.1"}.With(here1)), `pod 198.51.100.1:80 -> untouched`},
	}},
	{name: "the label headless", steps: []step{
		{given(edited(exposed.With(here1), func(s *lab.Service) {
			s.Labels = map[string]string{corev1.IsHeadlessService: ""}
		})), `pod 198.51.100.1:80 -> untouched`},
		{given(exposed.With(here1)), `pod 198.51.100.1:80 -> 10.244.1.10 masqueraded`},
	}},
	{name: "external IPs are not allowed", beyond: true, flags: []string{"--feature-gates=AllowServiceExternalIPs=false"}, steps: []step{
		{given(exposed.With(here1), edited(other.With(here2), func(s *lab.Service) { s.ExternalIP = "198.51.100.2" })), `
			pod,node,outside 198.51.100.1:80 -> untouched
			pod 198.51.100.2:80 -> 10.244.1.10 masqueraded`},
	}},
	{name: "no hints for nodes", flags: []string{"--feature-gates=PreferSameTrafficDistribution=false"}, steps: []step{
		{given(web.With(here1+" zone=a node=node2", here2+" zone=b node=node1")), `pod 10.96.0.10:80 -> 10.244.1.10`},
	}},
	{name: "only those with our name", beyond: true, flags: []string{"--service-proxy-name=wakeproxy"}, steps: []step{
		{given(exposed.With(here1), edited(other.With(here2), func(s *lab.Service) { s.Labels = ours })), `
			pod 10.96.0.10:80,10.96.0.99:80,198.51.100.1:80 -> untouched
			pod 10.96.0.11:80 -> 10.244.1.11`},
	}},
	{name: "an address that is its own endpoint", steps: []step{
		{given(itself.With("192.168.10.11 on=node1", here1)), `outside 192.168.10.11:8080 -> 192.168.10.11 10.244.1.10 [tcp]`},
		{given(edited(itself.With(there1, here1), func(s *lab.Service) { s.ExternalIP, s.ExternalLocal = there1, false })), `
			pod,node 10.244.2.10:8080 -> 10.244.2.10 10.244.1.10 masqueraded [tcp]`},
	}},
	{name: "an address that is its own endpoint on another node", beyond: true, steps: []step{ // kube-proxy drops the pod too
		{given(edited(itself.With("10.244.1.11 on=node2"), func(s *lab.Service) { s.ExternalIP = here2 })), `
			pod 10.244.1.11:8080 -> 10.244.1.11 [tcp]
			outside 10.244.1.11:8080 -> dropped [tcp]`},
	}},
	{name: "two Services claim one address", beyond: true, steps: []step{
		{given(edited(other.With(here2), func(s *lab.Service) { s.ExternalIP = "10.96.0.10" }), web.With(here1)), `pod 10.96.0.10:80 -> 10.244.1.10`},
		{given(edited(other.With(here2), func(s *lab.Service) { s.ExternalIP = "198.51.100.1" }), exposed.With(here1)), `
			pod 198.51.100.1:80 -> 10.244.1.11 masqueraded
			pod 198.51.100.2:80 -> 10.244.1.10 masqueraded`},
		{given(exposed.With(here1)), `pod 198.51.100.1:80 -> 10.244.1.10 masqueraded`},
	}},
	{name: "ports and addresses that no Service has", mode: "nftables", steps: []step{
		{given(web.With(here1)), `
			pod,node,outside 10.96.0.10:81 -> refused
			pod,node,outside 10.96.0.99:80 -> dropped`},
	}},
	{name: "ports and addresses that no Service has", mode: "iptables", steps: []step{
		{given(web.With(here1)), `pod,node,outside 10.96.0.10:81,10.96.0.99:80 -> untouched`},
	}},
	{name: "NodePorts are on the primary address", mode: "nftables", steps: []step{
		{given(exposed.With(here1)), `
			outside 192.168.10.21:30080 -> refused [tcp]
			node 127.0.0.1:30080 -> refused [tcp]`},
	}},
	{name: "NodePorts are on every address", mode: "iptables", steps: []step{
		{given(exposed.With(there1)), `
			outside 192.168.10.21:30080 -> 10.244.2.10 masqueraded
			node 127.0.0.1:30080 -> 10.244.2.10 masqueraded [v4] [tcp]
			node 127.0.0.1:30080 -> refused [v6] [tcp]`},
	}},
	{name: "no NodePorts on localhost", mode: "iptables", flags: []string{"--iptables-localhost-nodeports=false"}, steps: []step{
		{given(exposed.With(there1)), `node 127.0.0.1:30080 -> refused [tcp]`},
	}},
	{name: "NodePort addresses by CIDR", flags: []string{"--nodeport-addresses=192.168.10.16/28,fd00::c0a8:a10/124"}, steps: []step{
		{given(exposed.With(there1)), `
			outside 192.168.10.21:30080 -> 10.244.2.10 masqueraded
			outside 192.168.10.11:30080 -> refused [tcp]`},
	}},
	{name: "NodePort addresses primary", flags: []string{"--nodeport-addresses=primary"}, steps: []step{
		{given(exposed.With(there1)), `
			outside 192.168.10.11:30080 -> 10.244.2.10 masqueraded
			outside 192.168.10.21:30080 -> refused [tcp]`},
	}},
	{name: "NodePort addresses all", beyond: true, flags: []string{"--nodeport-addresses=all"}, steps: []step{
		{given(exposed.With(there1)), `
			outside 192.168.10.11:30080,192.168.10.21:30080 -> 10.244.2.10 masqueraded
			node 127.0.0.1:30080 -> refused [v6] [tcp]`},
	}},
	{name: "NodePort addresses mixed", beyond: true, flags: []string{"--nodeport-addresses=primary,localhost"}, steps: []step{
		{given(exposed.With(there1)), `
			outside 192.168.10.11:30080 -> 10.244.2.10 masqueraded
			outside 192.168.10.21:30080 -> refused [tcp]
			node 127.0.0.1:30080 -> 10.244.2.10 masqueraded [v4] [tcp]`},
	}},
	{name: "the mode ipvs", mode: "nftables", beyond: true, flags: []string{"--proxy-mode=ipvs", "--ipvs-scheduler=mh"}, steps: []step{
		{given(lab.Service{Name: "web", IP: "10.96.0.10", NodePort: 30080, Ports: lab.TCPOnly}.With(here1, there1)), `
			outside 192.168.10.11:30080,192.168.10.21:30080 -> 10.244.1.10 10.244.2.10 masqueraded [tcp]
			node 127.0.0.1:30080 -> refused [tcp]`},
	}},
	{name: "turns", mode: "nftables", beyond: true, flags: []string{"--balance=round-robin"}, steps: []step{weighted}},
	{name: "weights, resets and counts", beyond: true, flags: []string{"--service-metrics"}, steps: []step{
		weighted,
		{given(externalLocal.Annotated(annotation.ResetConnections, "true").With(here1+" weight=0", there1, there2+" weight=50")), `
			outside 192.168.10.11:30080,198.51.100.2:80 -> dropped
			pod 10.96.0.10:80 -> 10.244.2.10 10.244.2.11`},
		{given(exposed.With(here1 + " weight=0")), refusedEverywhere},
	}},
	{name: "masquerade all", flags: []string{"--masquerade-all", "--iptables-masquerade-bit=3"}, steps: []step{
		{given(externalLocal.With(here1)), `
			pod,node,outside 10.96.0.10:80 -> 10.244.1.10 masqueraded
			pod,outside 198.51.100.2:80 -> 10.244.1.10`},
	}},
	{name: "no detector", flags: []string{lab.NoClusterCIDR}, steps: []step{
		{given(externalLocal.With(here1, there1+" zone=b")), `pod,outside 198.51.100.2:80 -> 10.244.1.10`},
		{given(web.With(here1)), `pod,node,outside 10.96.0.10:80 -> 10.244.1.10`},
	}},
	{name: "pods by the node's CIDR", flags: []string{"--detect-local-mode=NodeCIDR"}, steps: detected},
	{name: "pods by bridge", flags: []string{"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cali-pod"}, steps: detected},
	{name: "pods by interface prefix", flags: []string{"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=cali"}, steps: detected},
}

// kube-proxy's iptables mode lets the node's own connections to those external addresses by.
const refusedEverywhere = `
	pod,node,outside 10.96.0.10:80,192.168.10.11:30080 -> refused
	pod,outside 198.51.100.1:80,198.51.100.2:80 -> refused
	node 198.51.100.1:80,198.51.100.2:80 -> refused [not:kube-proxy-iptables]`

var weighted = step{given(externalLocal.With(here1+" weight=200", here2, there1, there2+" weight=0")), `
	outside 192.168.10.11:30080,198.51.100.2:80 -> 10.244.1.10 10.244.1.11
	pod,node 10.96.0.10:80,198.51.100.2:80 -> 10.244.1.10 10.244.1.11 10.244.2.10 masqueraded:node`}

var ours = map[string]string{"service.kubernetes.io/service-proxy-name": "wakeproxy"}

// detected holds for each detector that knows only this node's pods.
var detected = []step{{given(externalLocal.With(there1)), `
	pod,node,outside 10.96.0.10:80 -> 10.244.2.10 masqueraded:node,outside
	pod 192.168.10.11:30080 -> 10.244.2.10
	pod2,outside 192.168.10.11:30080 -> dropped`}}
