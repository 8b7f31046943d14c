package nftables

import (
	"context"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

const podSetPrefix = "pods-"

func isPodSet(name string) bool { return strings.HasPrefix(name, podSetPrefix) }

// podSet makes the set for a rules.PodSet. It lasts while it has a pod or a rule names it, so either can be written first.
func (l *layout) podSet(to sink, pods rules.Name) *set {
	name := podSetPrefix + naming.Digest(pods.Namespace, pods.Name)
	if l.podSets[name] == nil {
		l.podSets[name] = &set{name: name, kind: ipSet, key: tuple{l.saddr()}}
	}
	to.set(l.podSets[name])
	return l.podSets[name]
}

// UpdatePodSets implements rules.PodSetWriter.
func (b *Backend) UpdatePodSets(_ context.Context, changes []rules.PodSetChange) error {
	return b.write(step.DiffPodSets(changes), memo{}, nil)
}
