package workload

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func TestTheRolloutOfADeployment(t *testing.T) {
	const done, failed = "NewReplicaSetAvailable", "ProgressDeadlineExceeded"
	ended := Rollout{Ended: start.Add(time.Second)}
	pastDeadline := Rollout{Ended: ended.Ended, Failed: true}
	rolling := Rollout{Phase: RollingOut}
	// It is to have two replicas.
	for name, c := range map[string]struct {
		generation, observed    int64
		all, updated, available int32
		reason                  string
		paused, quota           bool
		want                    Rollout
	}{
		"finished":                          {2, 2, 2, 2, 2, done, false, false, ended},
		"just edited":                       {3, 2, 2, 2, 2, done, false, false, Rollout{Phase: Unobserved}},
		"its first, in an init container":   {1, 1, 2, 2, 0, "ReplicaSetUpdated", false, false, rolling},
		"its first, past the deadline":      {1, 1, 2, 2, 0, failed, false, false, pastDeadline},
		"past it, with no old pod serving":  {2, 2, 3, 1, 0, failed, false, false, pastDeadline},
		"past it, with the old pods":        {2, 2, 3, 1, 2, failed, false, false, Rollout{Phase: Stuck}},
		"woken, with pods that crash":       {3, 3, 2, 2, 0, done, false, false, ended},
		"woken, past its quota":             {3, 3, 0, 0, 0, done, false, true, ended},
		"recreating":                        {2, 2, 0, 0, 0, done, false, false, rolling},
		"paused half way":                   {2, 2, 3, 1, 3, "DeploymentPaused", true, false, rolling},
		"paused with nothing to do":         {2, 2, 2, 2, 2, "DeploymentPaused", true, false, Rollout{}},
		"with no deadline":                  {2, 2, 3, 1, 2, "", false, false, rolling},
		"with no deadline, its first":       {1, 1, 2, 2, 1, "", false, false, rolling},
		"with no deadline, failing to wake": {3, 3, 2, 2, 0, "", false, false, Rollout{}},
	} {
		d := &appsv1.Deployment{
			ObjectMeta: metav1.ObjectMeta{Generation: c.generation},
			Spec:       appsv1.DeploymentSpec{Replicas: new(int32(2)), Paused: c.paused},
			Status:     appsv1.DeploymentStatus{ObservedGeneration: c.observed, Replicas: c.all, UpdatedReplicas: c.updated, AvailableReplicas: c.available},
		}
		if c.reason != "" {
			d.Status.Conditions = []appsv1.DeploymentCondition{{Type: appsv1.DeploymentProgressing, Reason: c.reason, LastUpdateTime: metav1.NewTime(start)}}
		}
		if c.quota {
			d.Status.Conditions = append(d.Status.Conditions, appsv1.DeploymentCondition{Type: appsv1.DeploymentReplicaFailure, Status: corev1.ConditionTrue})
		}
		if got := OfDeployment(d).Rollout; got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestTheRolloutOfAStatefulSet(t *testing.T) {
	// It has two replicas, and its update revision is b.
	for name, c := range map[string]struct {
		generation, observed int64
		updated, ready       int32
		current              string
		strategy             appsv1.StatefulSetUpdateStrategyType
		want                 RolloutPhase
	}{
		"finished":                    {2, 2, 2, 2, "b", "", RolledOut},
		"just edited":                 {3, 2, 2, 2, "b", "", Unobserved},
		"its first":                   {1, 1, 1, 0, "b", "", RollingOut},
		"at its last pod":             {2, 2, 2, 1, "a", "", RollingOut},
		"held at a partition":         {2, 2, 1, 2, "a", "", RollingOut},
		"woken, with pods that crash": {3, 3, 1, 0, "b", "", RolledOut},
		"with a pod still to delete":  {2, 2, 1, 2, "a", "OnDelete", RollingOut},
		"with every pod deleted":      {2, 2, 2, 2, "a", "OnDelete", RolledOut},
	} {
		s := &appsv1.StatefulSet{
			ObjectMeta: metav1.ObjectMeta{Generation: c.generation},
			Spec:       appsv1.StatefulSetSpec{Replicas: new(int32(2)), UpdateStrategy: appsv1.StatefulSetUpdateStrategy{Type: c.strategy}},
			Status: appsv1.StatefulSetStatus{
				ObservedGeneration: c.observed, Replicas: 2, UpdatedReplicas: c.updated, ReadyReplicas: c.ready, CurrentRevision: c.current, UpdateRevision: "b",
			},
		}
		if got := OfStatefulSet(s).Rollout.Phase; got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestWhatAStatefulSetsRolloutBecomesIfItStandsStill(t *testing.T) {
	for name, c := range map[string]struct {
		generation                int64
		updated, ready, partition int32
		want                      RolloutPhase
	}{
		"its first, never ready":         {1, 2, 0, 0, RolledOut},
		"its first, half ready":          {1, 2, 1, 0, RolledOut},
		"a later one, with no pod ready": {2, 0, 0, 0, RolledOut},
		"with an old pod that serves":    {2, 1, 1, 0, Stuck},
		"held at a partition":            {2, 1, 2, 1, RollingOut},
	} {
		s := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Generation: c.generation}}
		s.Spec.Replicas, s.Spec.UpdateStrategy.RollingUpdate = new(int32(2)), &appsv1.RollingUpdateStatefulSetStrategy{Partition: &c.partition}
		s.Status = appsv1.StatefulSetStatus{ObservedGeneration: c.generation, Replicas: 2, UpdatedReplicas: c.updated, ReadyReplicas: c.ready, UpdateRevision: "b"}
		rollout := OfStatefulSet(s).Rollout
		got := rollout.Phase
		if rollout.Progress != nil {
			got = rollout.Progress.Failed
		}
		if got != c.want || rollout.Phase != RollingOut {
			t.Errorf("%s: %v becomes %v, want %v", name, rollout.Phase, got, c.want)
		}
	}
}
