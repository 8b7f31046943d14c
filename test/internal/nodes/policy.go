package nodes

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// PolicyTable is the nftables table of the stand-in for a NetworkPolicy enforcer.
const PolicyTable = "inet lab-policy"

// enforcePolicies filters what each node forwards, and what its pods send to it, by the cluster's NetworkPolicies. As
// kube-network-policies does, it deletes its table and adds it anew whenever a pod changes, and so makes
// the kernel drop every queued packet. It has no table while there is no policy.
func (c *Cluster) enforcePolicies(t lab.T) {
	ctx, stop := context.WithCancel(context.Background())
	pods := lab.Informer(c.CoreV1().RESTClient(), "pods", &corev1.Pod{})
	namespaces := lab.Informer(c.CoreV1().RESTClient(), "namespaces", &corev1.Namespace{})
	policies := lab.Informer(c.NetworkingV1().RESTClient(), "networkpolicies", &networkingv1.NetworkPolicy{})
	changed := make(chan struct{}, 1)
	ring := func(any) {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	for _, informer := range []cache.SharedInformer{pods, namespaces, policies} {
		_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: ring, UpdateFunc: func(_, o any) { ring(o) }, DeleteFunc: ring})
		lab.Must(t, err)
		go informer.RunWithContext(ctx)
	}
	done := make(chan struct{})
	t.Cleanup(func() {
		stop()
		<-done
	})
	go func() {
		defer close(done)
		for installed := false; ; {
			select {
			case <-ctx.Done():
				return
			case <-changed:
			}
			e := enforcer{cached[*corev1.Pod](pods), cached[*corev1.Namespace](namespaces), cached[*networkingv1.NetworkPolicy](policies)}
			if !installed && len(e.policies) == 0 {
				continue
			}
			installed = len(e.policies) > 0
			for _, n := range c.Nodes {
				p := n.Exec(t, lab.Command{Args: []string{"nft", "-f", "-"}, Stdin: e.render(n.Name)})
				if p.Wait(t) != 0 {
					t.Errorf("enforcing policies on %s: %s", n.Name, p.Log())
				}
			}
		}
	}()
}

func cached[Object any](informer cache.SharedInformer) (all []Object) {
	for _, object := range informer.GetStore().List() {
		all = append(all, object.(Object))
	}
	return all
}

type enforcer struct {
	pods       []*corev1.Pod
	namespaces []*corev1.Namespace
	policies   []*networkingv1.NetworkPolicy
}

// An allowance is an ingress or an egress rule of a policy.
type allowance struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

func allowances(p *networkingv1.NetworkPolicy, direction networkingv1.PolicyType) (all []allowance) {
	if direction == networkingv1.PolicyTypeIngress {
		for _, rule := range p.Spec.Ingress {
			all = append(all, allowance{rule.From, rule.Ports})
		}
		return all
	}
	for _, rule := range p.Spec.Egress {
		all = append(all, allowance{rule.To, rule.Ports})
	}
	return all
}

func (e enforcer) render(node string) string {
	text := fmt.Sprintf("add table %[1]s\ndelete table %[1]s\n", PolicyTable)
	if len(e.policies) == 0 {
		return text
	}
	text += "table " + PolicyTable + " {\n"
	for _, chain := range []struct {
		hook      string
		direction networkingv1.PolicyType
	}{{"forward", networkingv1.PolicyTypeIngress}, {"forward", networkingv1.PolicyTypeEgress}, {"input", networkingv1.PolicyTypeEgress}} {
		text += fmt.Sprintf("chain %s-%s {\ntype filter hook %[1]s priority 0\nct state established,related accept\n", chain.hook, chain.direction)
		text += "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept\n"
		for _, pod := range e.pods {
			if pod.Spec.NodeName == node && !pod.Spec.HostNetwork {
				text += e.rulesOf(pod, chain.direction)
			}
		}
		text += "}\n"
	}
	return text + "}\n"
}

func (e enforcer) rulesOf(pod *corev1.Pod, direction networkingv1.PolicyType) (text string) {
	own, other := "daddr", "saddr"
	if direction == networkingv1.PolicyTypeEgress {
		own, other = other, own
	}
	for _, ip := range pod.Status.PodIPs {
		family := familyOf(ip.IP)
		isPod := fmt.Sprintf("%s %s %s", family, own, ip.IP)
		isolated := false
		for _, p := range e.policies {
			if p.Namespace != pod.Namespace || !slices.Contains(p.Spec.PolicyTypes, direction) || !selects(&p.Spec.PodSelector, pod.Labels) {
				continue
			}
			isolated = true
			for _, a := range allowances(p, direction) {
				for _, peer := range e.peerMatches(a.peers, p.Namespace, family, other) {
					for _, port := range portMatches(a.ports) {
						text += fmt.Sprintln(isPod, peer, port, "accept")
					}
				}
			}
		}
		if isolated {
			text += isPod + " drop\n"
		}
	}
	return text
}

func familyOf(addressOrCIDR string) string {
	address, _, _ := strings.Cut(addressOrCIDR, "/")
	if netip.MustParseAddr(address).Is4() {
		return "ip"
	}
	return "ip6"
}

func selects(selector *metav1.LabelSelector, set labels.Set) bool {
	compiled, err := metav1.LabelSelectorAsSelector(selector)
	return selector == nil || err == nil && compiled.Matches(set)
}

func (e enforcer) peerMatches(peers []networkingv1.NetworkPolicyPeer, namespace, family, side string) (matches []string) {
	if len(peers) == 0 {
		return []string{""}
	}
	for _, peer := range peers {
		if block := peer.IPBlock; block != nil {
			match := fmt.Sprint(family, " ", side, " ", block.CIDR)
			for _, except := range block.Except {
				match += fmt.Sprint(" ", family, " ", side, " != ", except)
			}
			if familyOf(block.CIDR) == family {
				matches = append(matches, match)
			}
			continue
		}
		for _, pod := range e.pods {
			if pod.Spec.HostNetwork || !e.inNamespaces(pod, peer.NamespaceSelector, namespace) || !selects(peer.PodSelector, pod.Labels) {
				continue
			}
			for _, ip := range pod.Status.PodIPs {
				if familyOf(ip.IP) == family {
					matches = append(matches, fmt.Sprint(family, " ", side, " ", ip.IP))
				}
			}
		}
	}
	return matches
}

func (e enforcer) inNamespaces(pod *corev1.Pod, selector *metav1.LabelSelector, otherwise string) bool {
	if selector == nil {
		return pod.Namespace == otherwise
	}
	return slices.ContainsFunc(e.namespaces, func(n *corev1.Namespace) bool { return n.Name == pod.Namespace && selects(selector, n.Labels) })
}

// portMatches knows ports only by number. A name gives a rule that nft refuses, which fails the test.
func portMatches(ports []networkingv1.NetworkPolicyPort) (matches []string) {
	if len(ports) == 0 {
		return []string{""}
	}
	for _, p := range ports {
		match := "meta l4proto " + strings.ToLower(string(*p.Protocol))
		switch {
		case p.Port == nil:
		case p.Port.Type == intstr.String:
			match += " named ports are not supported"
		case p.EndPort != nil:
			match += fmt.Sprintf(" th dport %d-%d", p.Port.IntVal, *p.EndPort)
		default:
			match += fmt.Sprint(" th dport ", p.Port.IntVal)
		}
		matches = append(matches, match)
	}
	return matches
}
