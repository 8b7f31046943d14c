package reprobe

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/clock"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// addContainer adds one that has started and is not ready.
func addContainer(pod *corev1.Pod, probe corev1.Probe) {
	name := fmt.Sprint("c", len(pod.Spec.Containers))
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, ReadinessProbe: &probe})
	pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, corev1.ContainerStatus{
		Name: name, Started: new(true), State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(start)}},
	})
}

func startingPod(name string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), Annotations: map[string]string{}}}
	addContainer(pod, corev1.Probe{PeriodSeconds: 10})
	return pod
}

// changes runs some schedules over the same pods until none has more to do, and returns when each change was made.
func changes(schedules []Schedule, pods ...*corev1.Pod) (times []time.Duration) {
	for c := (clock.Clock{Again: start}); !c.Again.IsZero(); {
		c = clock.Clock{Now: c.Again}
		for i := range schedules {
			var seen []*Pod
			byName := map[string]*corev1.Pod{}
			for _, pod := range pods {
				seen, byName[pod.Name] = append(seen, OfPod(pod)), pod
			}
			for _, p := range schedules[i].Due(seen, &c) {
				byName[p.Name].Annotations[annotation.Reprobe] = fmt.Sprint(p.Count + 1)
				times = append(times, c.Now.Sub(start))
			}
		}
	}
	return times
}

func TestWhichPodsAreProbedAgain(t *testing.T) {
	const all, none = "200 from 0s to 5m27.75s", "none"
	probe := func(p *corev1.Pod) *corev1.Probe { return p.Spec.Containers[0].ReadinessProbe }
	status := func(p *corev1.Pod) *corev1.ContainerStatus { return &p.Status.ContainerStatuses[0] }
	for name, c := range map[string]struct {
		edit func(*corev1.Pod)
		want string
	}{
		"one that has started":             {func(*corev1.Pod) {}, all},
		"after its initial delay":          {func(p *corev1.Pod) { probe(p).InitialDelaySeconds = 5 }, "200 from 5s to 5m32.75s"},
		"after the first of two":           {func(p *corev1.Pod) { addContainer(p, corev1.Probe{PeriodSeconds: 10, InitialDelaySeconds: 5}) }, all},
		"until its own period is as short": {func(p *corev1.Pod) { probe(p).PeriodSeconds = 2 }, "130 from 0s to 2m7.375s"},
		"for a sidecar": {func(p *corev1.Pod) {
			p.Spec, p.Status = corev1.PodSpec{InitContainers: p.Spec.Containers}, corev1.PodStatus{InitContainerStatuses: p.Status.ContainerStatuses}
		}, all},
		"from where an earlier leader stopped": {func(p *corev1.Pod) { p.Annotations[annotation.Reprobe] = "199" }, "1 from 3.725s to 3.725s"},
		"beside a ready container that needed two passes": {func(p *corev1.Pod) {
			probe(p).SuccessThreshold, status(p).Ready = 2, true
			addContainer(p, corev1.Probe{PeriodSeconds: 10})
		}, all},
		"not beside an unready one":           {func(p *corev1.Pod) { addContainer(p, corev1.Probe{PeriodSeconds: 10, SuccessThreshold: 2}) }, none},
		"not one that is ready":               {func(p *corev1.Pod) { status(p).Ready = true }, none},
		"not one that does not run":           {func(p *corev1.Pod) { status(p).State.Running = nil }, none},
		"not before its startup probe passes": {func(p *corev1.Pod) { status(p).Started = new(false) }, none},
		"not one with no probe":               {func(p *corev1.Pod) { p.Spec.Containers[0].ReadinessProbe = nil }, none},
		"not one that is probed each second":  {func(p *corev1.Pod) { probe(p).PeriodSeconds = 1 }, none},
		"not one that terminates":             {func(p *corev1.Pod) { p.DeletionTimestamp = new(metav1.Now()) }, none},
		"not one that opts out":               {func(p *corev1.Pod) { p.Annotations[annotation.Reprobe] = "never" }, none},
		"not one with a negative count":       {func(p *corev1.Pod) { p.Annotations[annotation.Reprobe] = "-1000" }, none},
	} {
		pod, got := startingPod("web"), none
		c.edit(pod)
		if times := changes(make([]Schedule, 1), pod); len(times) > 0 {
			got = fmt.Sprint(len(times), " from ", times[0], " to ", times[len(times)-1])
		}
		if got != c.want {
			t.Errorf("%s: the changes are %s, want %s", name, got, c.want)
		}
	}
}

func TestTwoServicesOfAPodDoNotDoubleTheRate(t *testing.T) {
	if got := changes(make([]Schedule, 2), startingPod("web"))[steadyCount]; got != time.Minute {
		t.Errorf("the steady changes end after %v", got)
	}
}

func TestFewPodsAreChangedAndAFailureIsNotRepeatedAtOnce(t *testing.T) {
	var pods []*Pod
	for i := range 100 {
		pods = append(pods, OfPod(startingPod(fmt.Sprint(i))))
	}
	var s Schedule
	for i, want := range []int{maxPods, 0, maxPods} {
		if got := len(s.Due(pods, &clock.Clock{Now: start.Add(time.Duration(i) * firstPause / 2)})); got != want {
			t.Errorf("in round %d, %d pods are due, want %d", i, got, want)
		}
	}
}
