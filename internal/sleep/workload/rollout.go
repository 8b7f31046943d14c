package workload

import (
	"cmp"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// A Rollout is how far a workload has got with its latest pod template.
type Rollout struct {
	Phase RolloutPhase
	// Ended is when it ended or passed its deadline, if that is recorded.
	Ended time.Time
	// Failed is set if its status says that it has passed its deadline.
	Failed bool
	// Progress is set while a kind that has no deadline of its own is RollingOut.
	Progress *Progress
}

// Progress changes with each step of a rollout. One that stands still for a Deployment's default deadline has failed.
type Progress struct {
	generation     int64
	updated, ready int32
	// Failed is the phase that it then has.
	Failed RolloutPhase
}

// IsBeyond reports whether there is a new rollout, or else more pods are updated, or else more are ready.
func (p Progress) IsBeyond(other Progress) bool {
	return p.generation != other.generation || cmp.Or(p.updated-other.updated, p.ready-other.ready) > 0
}

// A RolloutPhase is a step of a Rollout.
type RolloutPhase int

// The phases. Only the first lets a workload sleep, and from RollingOut on they stop its idle time.
const (
	RolledOut RolloutPhase = iota
	// Unobserved is a workload whose own controller has yet to look at its last change.
	Unobserved
	RollingOut
	// Stuck is a rollout that has passed its deadline while the old pods go on serving. From zero, only
	// the new ones would be started.
	Stuck
)

func condition(d *appsv1.Deployment, kind appsv1.DeploymentConditionType) appsv1.DeploymentCondition {
	for _, c := range d.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return appsv1.DeploymentCondition{}
}

func rollingOutIf(unfinished bool) Rollout {
	if unfinished {
		return Rollout{Phase: RollingOut}
	}
	return Rollout{}
}

func deploymentRollout(d *appsv1.Deployment) Rollout {
	status := d.Status
	wanted := ptr.Deref(d.Spec.Replicas, 1)
	hasOldPods := status.UpdatedReplicas < status.Replicas
	progress := condition(d, appsv1.DeploymentProgressing)
	// Its time is in whole seconds.
	ended := Rollout{Ended: progress.LastUpdateTime.Add(time.Second)}
	switch {
	case status.ObservedGeneration < d.Generation:
		return Rollout{Phase: Unobserved}
	case d.Spec.Paused:
		return rollingOutIf(hasOldPods)
	case progress.Type == "": // it has no deadline
		return rollingOutIf(hasOldPods || d.Generation == 1 && status.AvailableReplicas < wanted)
	case progress.Reason == "ProgressDeadlineExceeded" && hasOldPods && status.AvailableReplicas > 0:
		return Rollout{Phase: Stuck}
	case progress.Reason == "ProgressDeadlineExceeded":
		return Rollout{Ended: ended.Ended, Failed: true}
	case progress.Reason != "NewReplicaSetAvailable":
		return Rollout{Phase: RollingOut}
	}
	// The strategy Recreate leaves the last rollout's condition until the old pods have gone.
	cannotCreate := condition(d, appsv1.DeploymentReplicaFailure).Status == corev1.ConditionTrue
	if hasOldPods || status.UpdatedReplicas < wanted && !cannotCreate {
		return Rollout{Phase: RollingOut}
	}
	return ended
}

// statefulSetRollout counts one that is held back, by a partition or by OnDelete, as unfinished: from zero,
// every pod would get the new template.
func statefulSetRollout(s *appsv1.StatefulSet) Rollout {
	status, strategy := s.Status, s.Spec.UpdateStrategy
	onDelete := strategy.Type == appsv1.OnDeleteStatefulSetStrategyType
	unfinished := status.CurrentRevision != status.UpdateRevision
	switch {
	case status.ObservedGeneration < s.Generation:
		return Rollout{Phase: Unobserved}
	case s.Generation == 1:
		unfinished = status.ReadyReplicas < ptr.Deref(s.Spec.Replicas, 1)
	case onDelete:
		unfinished = status.UpdatedReplicas < status.Replicas
	}
	if !unfinished {
		return Rollout{}
	}
	progress := &Progress{generation: s.Generation, updated: status.UpdatedReplicas, ready: status.ReadyReplicas}
	oldPodsServe := s.Generation > 1 && status.UpdatedReplicas < status.Replicas && status.ReadyReplicas > 0
	if oldPodsServe && (onDelete || strategy.RollingUpdate != nil && ptr.Deref(strategy.RollingUpdate.Partition, 0) > 0) {
		progress = nil
	} else if oldPodsServe {
		progress.Failed = Stuck
	}
	return Rollout{Phase: RollingOut, Progress: progress}
}
