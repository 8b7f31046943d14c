package iptables

import (
	"context"
	"fmt"
	"slices"
)

// A hook is our one rule in a built-in chain.
type hook struct{ builtin, target string }

// hooks are added one by one, in this order. Masquerading must be there before any connection is translated.
var hooks = [...][]hook{
	raw:    {{"PREROUTING", services}, {"OUTPUT", services}},
	nat:    {{"POSTROUTING", prefix + "POSTROUTING"}, {"PREROUTING", services}, {"OUTPUT", services}},
	filter: {{"INPUT", prefix + "INPUT"}, {"FORWARD", prefix + "FORWARD"}, {"OUTPUT", prefix + "OUTPUT"}},
	// Calico accepts established connections in this table's PREROUTING, ahead of anyone else.
	mangle: {{"INPUT", services}, {"FORWARD", services}, {"OUTPUT", services}},
}

// placeIn returns where a built-in chain has the hook, or -1.
func (h hook) placeIn(builtin []string) int { return slices.Index(builtin, "-j "+h.target) }

// kubeProxysPlace does the same for kube-proxy's first rule.
func kubeProxysPlace(builtin []string) int {
	return slices.IndexFunc(builtin, func(rule string) bool { return isKubeProxys(targetOf(rule)) })
}

// isHooked reports whether a built-in chain has the hook where it must be. kube-proxy puts its own first
// whenever it finds that missing.
func (l layout) isHooked(id tableID, h hook, builtin []string) bool {
	ours := h.placeIn(builtin)
	theirs := kubeProxysPlace(builtin)
	overtaken := l.node.BeforeKubeProxy && id == nat && theirs >= 0 && theirs < ours
	return ours >= 0 && !overtaken
}

// ensure adds or moves a hook. It takes kube-proxy's place in the chain, so that a network plugin's rules
// which came before kube-proxy's come before ours. Otherwise it goes first.
func (s *stack) ensure(ctx context.Context, id tableID, h hook, builtin []string) error {
	if s.isHooked(id, h, builtin) {
		return nil
	}
	position := max(0, kubeProxysPlace(builtin)) + 1
	if h.placeIn(builtin) >= 0 {
		return s.tool.restore(ctx, id.String(), edit{},
			fmt.Sprintf("-D %s -j %s", h.builtin, h.target),
			fmt.Sprintf("-I %s %d -j %s", h.builtin, position, h.target))
	}
	client, err := s.tool.client()
	if err != nil {
		return err
	}
	return client.Insert(id.String(), h.builtin, position, "-j", h.target)
}
