// Package reprobe decides when to have kubelet probe a starting pod again. Each time that kubelet syncs a pod, it
// runs the readiness probes of the containers that have started and are not ready, and a changed annotation causes a
// sync. No liveness or startup probe runs that way, nor a ready container's, so it cannot make a pod fail.
// The package does no I/O, and it must not know which pods a client waits for.
package reprobe

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/clock"
)

const (
	// kubeletPeriod is how often kubelet looks at its containers. It syncs a pod at most once in that time.
	kubeletPeriod = time.Second
	// firstPause has a change waiting for each of those looks. After steadyCount changes, which take a minute,
	// each pause is longer than the last by pauseStep.
	firstPause, pauseStep = 750 * time.Millisecond, 25 * time.Millisecond
	steadyCount           = 80
	// maxCount is for the whole life of a pod. It is reached after five and a half minutes.
	maxCount = 200
	// maxPods is for one Service. The first pod to be ready is all that a wake needs.
	maxPods = 3
)

// A Pod is what is kept of one behind a Service that is waking.
type Pod struct {
	metav1.ObjectMeta
	// Count is how often its annotation has been changed.
	Count int
	// from is when the initial delay of an unready container's probe ends. It is zero if the pod is to be left alone.
	from time.Time
}

func pauseAfter(count int) time.Duration {
	return firstPause + time.Duration(max(0, count-steadyCount))*pauseStep
}

// OfPod converts a Pod.
func OfPod(o *corev1.Pod) *Pod {
	p := &Pod{ObjectMeta: metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name, UID: o.UID, ResourceVersion: o.ResourceVersion}}
	// Any value that is no count is the owner's, who opts out with it.
	count, err := strconv.ParseUint(cmp.Or(o.Annotations[annotation.Reprobe], "0"), 10, 16)
	if p.Count = int(count); err == nil && count < maxCount && o.DeletionTimestamp == nil {
		p.from = firstUsefulProbe(o, max(kubeletPeriod, pauseAfter(p.Count)))
	}
	return p
}

// firstUsefulProbe returns zero unless some container waits for a readiness probe whose period is above a pause.
func firstUsefulProbe(o *corev1.Pod, pause time.Duration) (first time.Time) {
	statuses := map[string]corev1.ContainerStatus{}
	for _, status := range slices.Concat(o.Status.InitContainerStatuses, o.Status.ContainerStatuses) {
		statuses[status.Name] = status
	}
	for _, c := range slices.Concat(o.Spec.InitContainers, o.Spec.Containers) {
		probe, status := c.ReadinessProbe, statuses[c.Name]
		switch {
		case probe == nil || status.Ready:
		case probe.SuccessThreshold > 1:
			return time.Time{} // each extra probe would count as a pass, and its owner wants them a period apart
		case status.State.Running != nil && ptr.Deref(status.Started, false) && seconds(probe.PeriodSeconds) > pause:
			if at := status.State.Running.StartedAt.Add(seconds(probe.InitialDelaySeconds)); first.IsZero() || at.Before(first) {
				first = at
			}
		}
	}
	return first
}

func seconds(n int32) time.Duration { return time.Duration(n) * time.Second }

// A Schedule paces the changes to the pods of one Service. Its zero value is ready for use.
type Schedule struct{ last map[types.UID]change }

// A change is the last attempt on a pod, and the count that it was to write.
type change struct {
	at    time.Time
	count int
}

// Due returns those of a Service's pods whose Count is to be raised by one now. The clock learns when more will be.
func (s *Schedule) Due(pods []*Pod, c *clock.Clock) (due []*Pod) {
	pods = slices.DeleteFunc(slices.Clone(pods), func(p *Pod) bool { return p.from.IsZero() })
	slices.SortFunc(pods, func(a, b *Pod) int { return cmp.Or(a.from.Compare(b.from), strings.Compare(a.Name, b.Name)) })
	known := s.last
	s.last = map[types.UID]change{}
	for _, p := range pods[:min(len(pods), maxPods)] {
		last := known[p.UID]
		if p.Count > last.count { // the change was made for another Service of the pod, or for an earlier wake
			last = change{c.Now, p.Count}
		}
		if !c.Before(clock.Later(p.from, last.at.Add(pauseAfter(p.Count)))) {
			due, last = append(due, p), change{c.Now, p.Count + 1}
			c.Within(pauseAfter(p.Count), c.Now)
		}
		s.last[p.UID] = last
	}
	return due
}
