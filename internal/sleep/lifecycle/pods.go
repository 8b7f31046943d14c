package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	// podsAge is how long a reading of a Service's pods is good for.
	podsAge = resyncPeriod
	// initTime is how long an init container keeps a Service awake. It is a Deployment's default deadline.
	initTime = 10 * time.Minute
)

// Pods is what a Service's pods say of why none is ready.
type Pods struct {
	Trouble string
	// InitSince is when an init container began that is still on its first run, or zero.
	InitSince time.Time
}

// OfPods converts some pods. It tells of a failure before it tells of a pod that is only slow.
func OfPods(pods []corev1.Pod) Pods {
	var found Pods
	var failure, delay string
	for i := range pods {
		pod := &pods[i]
		if pod.DeletionTimestamp != nil || hasEnded(pod) {
			continue
		}
		if why := failureOf(pod); why != "" {
			failure = cmp.Or(failure, fmt.Sprintf("pod %s %s", pod.Name, why))
			continue
		}
		why := "has not started"
		if init := runningInit(pod); init != nil {
			found.InitSince = later(found.InitSince, init.State.Running.StartedAt.Time)
			why = "is still in its init container " + init.Name
		} else if pod.Status.Phase == corev1.PodRunning {
			why = "runs, and is not ready"
		}
		delay = cmp.Or(delay, fmt.Sprintf("pod %s %s", pod.Name, why))
	}
	found.Trouble = cmp.Or(failure, delay)
	return found
}

func failureOf(pod *corev1.Pod) string {
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
			return "cannot be scheduled: " + c.Message
		}
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		var waiting corev1.ContainerStateWaiting
		if c.State.Waiting != nil {
			waiting = *c.State.Waiting
		}
		// A container that crashes again and again waits in CrashLoopBackOff only for part of the time.
		last := cmp.Or(c.State.Terminated, c.LastTerminationState.Terminated)
		switch {
		case slices.Contains([]string{"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}, waiting.Reason):
			return fmt.Sprintf("cannot pull the image %s (%s)", c.Image, waiting.Reason)
		case last != nil && !c.Ready && (c.RestartCount > 0 || last.ExitCode != 0):
			return fmt.Sprintf("is in CrashLoopBackOff: container %s ended with code %d (%s)", c.Name, last.ExitCode, last.Reason)
		case waiting.Reason != "" && waiting.Reason != "ContainerCreating" && waiting.Reason != "PodInitializing":
			return fmt.Sprintf("cannot start container %s (%s): %s", c.Name, waiting.Reason, waiting.Message)
		}
	}
	return ""
}

// runningInit returns the init container that a pod waits for. Sidecars before it run too, so it is the last.
func runningInit(pod *corev1.Pod) (last *corev1.ContainerStatus) {
	for i, c := range pod.Status.InitContainerStatuses {
		if c.State.Running != nil && pod.Status.Phase == corev1.PodPending {
			last = &pod.Status.InitContainerStatuses[i]
		}
	}
	return last
}

// A podReading is a Service's pods, and when the API server gave them.
type podReading struct {
	Pods
	at time.Time
}

// podsOf returns what the pods of a Service with no ready endpoint say, or else has them read. Pods are
// not watched: they are too many, and seldom needed.
func (d *decider) podsOf(s *service) (pods Pods, known bool) {
	if s.ready || s.atZero || len(s.Spec.Selector) == 0 {
		return Pods{}, true
	}
	if d.now.Sub(s.memory.pods.at) >= podsAge {
		d.do(Action{Request: ReadPods{Service: s.Name, Selector: s.Spec.Selector}, service: s.Name})
		return Pods{}, false
	}
	pods = s.memory.pods.Pods
	for _, r := range s.targets {
		if w := d.workloads[r]; w != nil && w.CannotCreate != "" {
			pods.Trouble = fmt.Sprintf("%s cannot create pods: %s", r, w.CannotCreate)
		}
	}
	pods.Trouble = oneLine(pods.Trouble)
	return pods, true
}

// withTrouble adds to a message why the pods do not come, if that is known.
func (p Pods) withTrouble(message string) string {
	if p.Trouble == "" {
		return message
	}
	return message + ": " + p.Trouble
}

// stillStarting keeps a Service awake for an init container. One that was deployed during a sleep runs at
// the next wake, when its rollout has long counted as ended.
func (d *decider) stillStarting(s *service) error {
	pods, known := d.podsOf(s)
	if !known || d.before(pods.InitSince.Add(initTime)) {
		return fmt.Errorf("its pods get %v for an init container", initTime)
	}
	return nil
}

// tellOfTimeout warns of a wake that ran out of time, once it can say why.
func (d *decider) tellOfTimeout(s *service) {
	if !s.memory.timeoutUntold {
		return
	}
	if pods, known := d.podsOf(s); known {
		s.memory.timeoutUntold = false
		d.warn(s, WakeTimedOut, errors.New(pods.withTrouble(fmt.Sprintf("no endpoint became ready within %v of a wake", s.policy.HoldTimeout))))
	}
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
