package workload

import (
	"slices"
	"strings"
	"time"

	"github.com/robfig/cron/v3"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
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
	job := &o.Spec.JobTemplate
	w := withoutPods(&o.ObjectMeta, CronJob, oneIf(!ptr.Deref(o.Spec.Suspend, false)), job.Spec.Template.Annotations, job.Annotations)
	w.Hosts = hostsOf(&job.Spec.Template.Spec)
	w.noteMarks(o, false)
	// With no zone, Kubernetes goes by that of its controller manager, which is nearly always UTC.
	text := o.Spec.Schedule
	if !strings.Contains(text, "TZ=") {
		text = "TZ=" + ptr.Deref(o.Spec.TimeZone, "UTC") + " " + text
	}
	if times, err := cron.ParseStandard(text); err == nil { // the API server has checked it with the same library
		w.Schedule = &Schedule{times, ptr.Deref(o.Status.LastScheduleTime, o.CreationTimestamp).Time}
	}
	return w
}

// A Schedule says when a CronJob, or a kind like it, runs.
type Schedule struct {
	times   cron.Schedule
	lastRun time.Time
}

// Next returns the first run that has not begun, and is not due before a time. It is zero if there is none.
func (s *Schedule) Next(notBefore time.Time) time.Time {
	if s.times == nil {
		return time.Time{}
	}
	// A schedule such as @every 1h counts from the last run.
	if next := s.times.Next(s.lastRun); !next.Before(notBefore) {
		return next
	}
	return s.times.Next(notBefore)
}

func switchCronJob(_ *unstructured.Unstructured, replicas int32) Patch {
	return Patch{}.With(replicas == 0, "spec", "suspend")
}

// OfJob converts a Job, which is never scaled. It has one replica while it runs.
func OfJob(o *batchv1.Job) *Workload {
	finished := slices.ContainsFunc(o.Status.Conditions, func(c batchv1.JobCondition) bool {
		return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
	})
	w := withoutPods(&o.ObjectMeta, Job, oneIf(!finished && !ptr.Deref(o.Spec.Suspend, false)), o.Spec.Template.Annotations)
	if w.Replicas > 0 {
		w.Hosts = hostsOf(&o.Spec.Template.Spec)
	}
	return w
}
