package workload

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/clock"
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
		if pod.DeletionTimestamp != nil || HasEnded(pod) {
			continue
		}
		if why := failureOf(pod); why != "" {
			failure = cmp.Or(failure, fmt.Sprintf("pod %s %s", pod.Name, why))
			continue
		}
		why := "has not started"
		if init := runningInit(pod); init != nil {
			found.InitSince = clock.Later(found.InitSince, init.State.Running.StartedAt.Time)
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

// HasEnded reports whether a pod has given up its addresses.
func HasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
