package proxier

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

// podsPerWrite is about how many addresses the PodSets of one write have in all. The other PodSets wait for a later turn,
// so that Services' changes can go between.
const podsPerWrite = 5_000

// pendingPodSets has the changes that are not in the kernel yet.
type pendingPodSets map[rules.Name]rules.PodSetChange

func nameOf(c rules.PodSetChange) rules.Name { return cmp.Or(c.New, c.Old).Name }

func sizeOf(c rules.PodSetChange) int { return 1 + len(cmp.Or(c.New, c.Old).IPs) }

func isWanted(c rules.PodSetChange) bool  { return c.New != nil }
func isRemoval(c rules.PodSetChange) bool { return c.New == nil }

func (p pendingPodSets) add(c rules.PodSetChange) {
	name := nameOf(c)
	if earlier, ok := p[name]; ok {
		c.Old = earlier.Old
	}
	p[name] = c
	if c.Old == c.New {
		delete(p, name)
	}
}

// next returns such changes for one write. The smallest go first, so that large ones hold up only each other.
func (p pendingPodSets) next(such func(rules.PodSetChange) bool) (changes []rules.PodSetChange) {
	for _, c := range p {
		if such(c) {
			changes = append(changes, c)
		}
	}
	slices.SortFunc(changes, func(a, b rules.PodSetChange) int { return cmp.Compare(sizeOf(a), sizeOf(b)) })
	size := 0
	for i, c := range changes {
		if size >= podsPerWrite {
			return changes[:i]
		}
		size += sizeOf(c)
	}
	return changes
}

// writePodSets commits some pending changes, and reports whether that succeeded.
func (l *Loop) writePodSets(ctx context.Context, backend rules.Backend, changes []rules.PodSetChange, start time.Time) bool {
	if writer, ok := backend.(rules.PodSetWriter); ok && len(changes) > 0 {
		if err := writer.UpdatePodSets(ctx, changes); err != nil {
			l.failed(ctx, err, start, false)
			return false
		}
	}
	l.podSetsCommitted(changes)
	return true
}

func (l *Loop) podSetsCommitted(changes []rules.PodSetChange) {
	for _, c := range changes {
		delete(l.podSets, nameOf(c))
	}
	l.status.podSetsCommitted(changes)
}
