package workload

import (
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

func oneIf(on bool) int32 {
	if on {
		return 1
	}
	return 0
}

// OfCronJob converts a CronJob.
func OfCronJob(o *batchv1.CronJob) *Workload {
	return withoutPods(&o.ObjectMeta, CronJob, oneIf(!ptr.Deref(o.Spec.Suspend, false)))
}

func switchCronJob(on bool) Patch { return Patch{Spec: Spec{Suspend: new(!on)}} }

// OfJob converts a Job, which is never scaled. It has one replica while it runs.
func OfJob(o *batchv1.Job) *Workload {
	finished := slices.ContainsFunc(o.Status.Conditions, func(c batchv1.JobCondition) bool {
		return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
	})
	return withoutPods(&o.ObjectMeta, Job, oneIf(!finished && !ptr.Deref(o.Spec.Suspend, false)))
}
