package workload

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

func TestWhichPodsAskNotToBeDisrupted(t *testing.T) {
	for _, c := range []struct {
		key, value string
		asks       bool
	}{
		{"karpenter.sh/do-not-disrupt", "true", true},
		{"karpenter.sh/do-not-disrupt", "30m", true},
		{"karpenter.sh/do-not-disrupt", "False", false},
		{"karpenter.sh/do-not-evict", "true", true},
		{safeToEvict, "false", true},
		{safeToEvict, "true", false},
	} {
		d := &appsv1.Deployment{}
		d.Spec.Template.Annotations = map[string]string{c.key: c.value}
		if got := OfDeployment(d).DoNotDisrupt; (got == c.key) != c.asks {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestNeverCountsOnEachTemplate(t *testing.T) {
	never := map[string]string{annotation.IdleAfter: "NEVER"}
	d, job, onJob, onPod := &appsv1.Deployment{}, &batchv1.Job{}, &batchv1.CronJob{}, &batchv1.CronJob{}
	d.Spec.Template.Annotations, job.Spec.Template.Annotations = never, never
	onJob.Spec.JobTemplate.Annotations, onPod.Spec.JobTemplate.Spec.Template.Annotations = never, never
	for i, w := range []*Workload{OfDeployment(d), OfJob(job), OfCronJob(onJob), OfCronJob(onPod)} {
		if !w.NeverSleeps || len(w.Unread) > 0 {
			t.Errorf("workload %d has %+v", i, w.WorkloadPolicy)
		}
	}
}

func TestWhichTemplatesDialAService(t *testing.T) {
	db := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db"}}
	for container, want := range map[string]bool{
		`env: [{name: DB_HOST, value: db}]`:                                  true,
		`env: [{name: X, value: "db:5432"}]`:                                 true,
		`env: [{name: X, value: "postgres://user:secret@db/shop"}]`:          true,
		`env: [{name: X, value: "a:1,db-0.db.shop.svc.cluster.local:1"}]`:    true,
		`env: [{name: X, value: "$(POD).db.$(NAMESPACE).svc"}]`:              true,
		`args: [--replicaof, db-0.db, "6379"]`:                               true,
		`command: [psql, -h, db]`:                                            true,
		`args: [--host=db]`:                                                  true,
		`command: [sh, -c, "until pg_isready -h db.shop; do sleep 1; done"]`: true,

		`env: [{name: POSTGRES_USER, value: db}]`:     false,
		`env: [{name: DB_HOST, value: db.other.svc}]`: false,
		`env: [{name: DB_HOST, value: db-ro}]`:        false,
		`args: [migrate, db]`:                         false,
		`args: [--file=/var/lib/shop.db]`:             false,
	} {
		w := &Workload{Template: Template{Hosts: hostsOf(&templateOf(t, "spec: {containers: [{"+container+"}]}").Spec)}}
		if w.Dials(db) != want {
			t.Errorf("%s has the hosts %q, want it to dial db: %v", container, w.Hosts, want)
		}
	}
}

func TestTheNextRunOfACronJob(t *testing.T) {
	now := start.Add(10 * time.Hour)
	for _, c := range []struct {
		schedule string
		zone     *string
		lastRun  time.Time
		want     string
	}{
		{"0 3 * * *", nil, start.Add(3 * time.Hour), "2026-01-02T03:00:00Z"},
		{"0 3 * * *", new("Europe/Berlin"), start.Add(2 * time.Hour), "2026-01-02T02:00:00Z"},
		{"CRON_TZ=Asia/Tokyo 0 3 * * *", nil, start, "2026-01-01T18:00:00Z"},
		{"@hourly", nil, start, "2026-01-01T11:00:00Z"},
		{"@every 12h", nil, start.Add(time.Hour), "2026-01-01T13:00:00Z"},
		{"0 0 31 2 *", nil, start, "0001-01-01T00:00:00Z"},
	} {
		cron := &batchv1.CronJob{Spec: batchv1.CronJobSpec{Schedule: c.schedule, TimeZone: c.zone}}
		cron.Status.LastScheduleTime = &metav1.Time{Time: c.lastRun}
		if got := OfCronJob(cron).Schedule.Next(now).UTC().Format(time.RFC3339); got != c.want {
			t.Errorf("%s: got %s, want %s", c.schedule, got, c.want)
		}
	}
}
