package lifecycle

import (
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
)

var (
	cronJobs = schema.GroupKind{Group: batchv1.GroupName, Kind: "CronJob"}
	jobs     = schema.GroupKind{Group: batchv1.GroupName, Kind: "Job"}
)

// IsCronJob reports whether to scale the workload is to suspend or resume it.
func (r Ref) IsCronJob() bool { return r.Kind == cronJobs }

func oneIf(on bool) int32 {
	if on {
		return 1
	}
	return 0
}

// OfCronJob converts a CronJob. It has one replica, or none while it is suspended, and so sleeps as any workload does.
func OfCronJob(o *batchv1.CronJob) *Workload {
	return withoutPods(&o.ObjectMeta, cronJobs, oneIf(!ptr.Deref(o.Spec.Suspend, false)))
}

// OfJob converts a Job, which is never scaled. It has one replica while it runs.
func OfJob(o *batchv1.Job) *Workload {
	finished := slices.ContainsFunc(o.Status.Conditions, func(c batchv1.JobCondition) bool {
		return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
	})
	return withoutPods(&o.ObjectMeta, jobs, oneIf(!finished && !ptr.Deref(o.Spec.Suspend, false)))
}
