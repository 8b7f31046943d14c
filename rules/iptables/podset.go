package iptables

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// A rules.PodSet is a shared chain with a rule for each pod. A chain cannot make its caller return, so it answers by
// setting the masquerade bit. The caller clears that bit before and after, and nothing asks for masquerading until later.

func podChain(pods rules.Name) string {
	return prefix + "PODS-" + naming.Digest(pods.Namespace, pods.Name)
}

// pod adds one of a PodSet to the tables in which connections are held.
func (l layout) pod(to *part, id tableID, pods rules.Name, ip netip.Addr) {
	if (id == raw || id == nat) && rules.FamilyOf(ip) == l.stack.Family {
		to.lines = append(to.lines, line{chain: podChain(pods), rank: -1, text: matchIP("-s", ip) + l.mark()})
	}
}

// returnIfIgnoredPod returns the rules that leave a chain for a packet from one of the port's ignored pods.
func (l portLayout) returnIfIgnoredPod() []string {
	if len(l.port.IgnorePods) == 0 {
		return nil
	}
	body := []string{l.unmark()}
	for _, pods := range l.port.IgnorePods {
		// This last rule keeps the chain while it has no pod.
		body = append(body, "-j "+l.share(podChain(pods), comment(naming.Label(pods, ""))+"-j RETURN"))
	}
	return append(body, fmt.Sprintf("-m mark --mark %#[1]x/%#[1]x -g %s", l.node.Mark, l.share(prefix+"UNMARK", l.unmark())))
}

// UpdatePodSets implements rules.PodSetWriter.
func (b *Backend) UpdatePodSets(ctx context.Context, changes []rules.PodSetChange) error {
	return b.write(ctx, step.DiffPodSets(changes), memo{})
}
