package lifecycle

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// Resources are some pods, and what they request.
type Resources struct {
	Pods, MilliCPU, MemoryBytes int64
}

func (r Resources) plus(other Resources, times int32) Resources {
	n := int64(times)
	return Resources{r.Pods + n*other.Pods, r.MilliCPU + n*other.MilliCPU, r.MemoryBytes + n*other.MemoryBytes}
}

func requestsOf(template *corev1.PodSpec) Resources {
	pod := &corev1.Pod{Spec: *template.DeepCopy()}
	// A pod gets a limit as its request, where its template has none.
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			resources := &containers[i].Resources
			requests := copyOf(resources.Limits)
			maps.Copy(requests, resources.Requests)
			resources.Requests = requests
		}
	}
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	return Resources{Pods: 1, MilliCPU: requests.Cpu().MilliValue(), MemoryBytes: requests.Memory().Value()}
}

// frees returns what a Service's sleep does or would. It leaves out the workloads that another has counted.
func (d *decider) frees(s *service, counted map[Ref]bool) (freed Resources) {
	var goals []goal
	if s.stored.Idled() {
		goals, _ = d.goals(s)
	} else if !s.passive {
		for _, r := range s.sleepers() {
			if w := d.workloads[r]; w != nil {
				goals = append(goals, goal{r, w.Replicas})
			}
		}
	}
	for _, g := range goals {
		each := Resources{Pods: 1} // nothing else is known of a kind that is not watched
		if w := d.workloads[g.Ref]; w != nil {
			each = w.Requests
		}
		anothers := slices.Contains(s.companions, g.Ref) && !slices.Contains(d.unit.unserved, g.Ref)
		if !counted[g.Ref] && !anothers {
			counted[g.Ref] = true
			freed = freed.plus(each, g.replicas)
		}
	}
	return freed
}

// savings returns a Service's record. One of real sleeps does not go on from one of observed sleeps, or the reverse.
func (s *service) savings() annotation.Savings {
	observed := s.policy.Observe && !s.stored.Idled()
	if s.stored.Savings.Observed != observed {
		return annotation.Savings{Observed: observed}
	}
	return s.stored.Savings
}

func (t transition) withSavings(record annotation.Savings) transition {
	t[annotation.SavingsKey] = record.Encode()
	return t
}

// keepSavings adds to a transition what removes a record that is no longer wanted, or ends a sleep in it that
// something else has ended.
func (d *decider) keepSavings(s *service, t transition) transition {
	switch {
	case s.stored.Idled():
		return t
	case !s.policy.TakesPart():
		return t.withSavings(annotation.Savings{})
	case s.policy.Observe:
		return t.withSavings(s.savings())
	}
	return t.withSavings(s.savings().End(d.now))
}

func (d *decider) timeAsleep(s *service) time.Duration {
	return time.Duration(s.savings().End(d.now).AsleepSeconds) * time.Second
}

// savingsAtWake returns a Service's record as its state is removed. Its sleep ended when the wake began.
func (d *decider) savingsAtWake(s *service) annotation.Savings {
	record := s.savings()
	w := s.memory.wake
	if w == nil {
		return record.End(d.now)
	}
	if s.ready && !w.byOthers && !w.interruptsSleep && !record.AsleepSince.IsZero() {
		record = record.WithWake(d.now.Sub(w.began))
	}
	return record.End(w.began)
}
