package lifecycle

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// forget deletes every record, and has a new controller take over.
func (b *bench) forget() *bench {
	clear(b.records)
	b.restart()
	return b
}

func (b *bench) wrote(want string) {
	b.t.Helper()
	if got := strings.Join(b.recordLog, ", "); got != want {
		b.t.Errorf("at %v:\ngot  %s\nwant %s", b.now.Sub(start), got, want)
	}
	b.recordLog = nil
}

func (b *bench) editRecord(name string, edit func(*record.Spec)) *bench {
	r := record.SleepGroup{ObjectMeta: metav1.ObjectMeta{Name: name}}
	if old := b.records[name]; old != nil {
		r = *old
	}
	edit(&r.Spec)
	b.putRecord(&r)
	return b
}

func (b *bench) hasRecords(want string) {
	b.t.Helper()
	if got := strings.Join(slices.Sorted(maps.Keys(b.records)), " "); got != want {
		b.t.Errorf("at %v the records are %q, want %q", b.now.Sub(start), got, want)
	}
}

func countOf(name string, replicas int32) []annotation.Target {
	return []annotation.Target{ref(workload.Deployment, name).WithCount(replicas)}
}

func TestTheRecord(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"it is written at each change, and not while nothing changes": func(b *bench) {
			b.after(0).wrote("record web: Settling, record web: Asleep")
			b.podsFollow().after(time.Hour).wrote("")
			b.call("web").podsFollow().wrote("record web: Waking, record web: Awake")
			b.restart()
			b.annotate("web", "idle-after=", "unidle=true")
			b.after(time.Minute).wrote("record web: Awake")
			b.restart()
			b.after(time.Hour).wrote("")
		},
		"steady use is written once in the refresh period, though each decision has a new report": func(b *bench) {
			b.used["web"] = true
			b.after(10 * time.Minute).recordLog = nil
			for range 600 {
				b.after(time.Second)
			}
			if age := b.now.Sub(b.records["web"].Status.LastUse.At); len(b.recordLog) != 10 || age > time.Minute {
				b.t.Errorf("%d writes, and the last use is %v old", len(b.recordLog), age)
			}
		},
		"it has every blocker, with the remedies": func(b *bench) {
			b.annotate("web", "hold-timeout=soon")
			b.scale("web", 11)
			b.rollout(workload.Rollout{Phase: workload.RollingOut})
			b.after(time.Second)
			var got []string
			for _, blocker := range b.records["web"].Status.Blockers {
				got = append(got, fmt.Sprint(blocker.Reason, ": ", blocker.Remedy))
			}
			if want := "[BadAnnotation: correct that annotation TooManyReplicas: raise the controller's --max-wake-replicas RollingOut: ]"; fmt.Sprint(got) != want {
				b.t.Errorf("got  %v\nwant %s", got, want)
			}
		},
		"it has the last waker, and the conditions": func(b *bench) {
			b.asleep()
			conditions := func() string {
				status := b.records["web"].Status.Conditions
				return fmt.Sprint(meta.IsStatusConditionTrue(status, "Awake"), meta.IsStatusConditionTrue(status, "Asleep"))
			}
			asleep := conditions()
			b.calls = []Call{{Service: "web", Connection: record.Connection{Client: netip.MustParseAddr("10.244.1.7")}}}
			b.after(0).podsFollow()
			if got := fmt.Sprint(asleep, conditions(), b.records["web"].Status.LastWake); got != "false truetrue false"+
				"{2026-01-01 00:01:00 +0000 UTC a connection is waiting web {10.244.1.7  } 2026-01-01 00:00:00 +0000 UTC it was unused for 10m0s }" {
				b.t.Error(got)
			}
		},
		"a group has one, whose name lasts": func(b *bench) {
			b.addApp("db", 1)
			b.addService("admin", "web")
			b.after(0).hasRecords("db web")
			b.podsFollow().annotateNamespace("together=true")
			b.after(time.Minute).has("db=0 web=0").hasRecords("db")
			b.call("admin").has("db=1 web=3").podsFollow().hasRecords("wakeproxy.unit")
		},
		"nothing sleeps if it cannot be written, and all still wakes": func(b *bench) {
			b.asleep()
			b.forget().denied["records"] = true
			b.call("web").podsFollow().has("web=3").after(time.Hour).has("web=3")
			if last := b.events[len(b.events)-1]; last.Reason != SleepRefused || last.Message != "records is denied" {
				b.t.Errorf("the last Event is %+v", last)
			}
		},
		"in a unit each Service has its own counts, and the first has the rest": func(b *bench) {
			b.asUnit().asleep()
			if got, want := fmt.Sprint(b.stored("api").Targets, b.stored("web").Targets), "[{Deployment api apps 2} {CronJob cron batch 1} {Deployment worker apps 4}] [{Deployment web apps 3}]"; got != want {
				b.t.Errorf("got  %s\nwant %s", got, want)
			}
		},
	})
}

func TestNoCountIsLost(t *testing.T) {
	losses := map[string]func(*bench){
		"the record is deleted":       func(b *bench) { clear(b.records) },
		"the record loses its counts": func(b *bench) { b.editRecord(annotation.UnitName, func(s *record.Spec) { s.Restore = nil }) },
		"every Service is replaced": func(b *bench) {
			b.addService("api", "api")
			b.addService("web", "web")
		},
		"the Service with the workers' counts is deleted, and then the record": func(b *bench) {
			delete(b.services, "api")
			b.after(time.Second)
			clear(b.records)
		},
	}
	for name, lose := range losses {
		for _, restarts := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", new controller: ", restarts), func(t *testing.T) {
				b := newBench(t).asUnit()
				b.asleep()
				if lose(b); restarts {
					b.restart()
				}
				b.after(time.Minute).has(unitAsleep).says("asleep")
				if got := len(b.records[annotation.UnitName].Spec.Restore); got != 4 {
					t.Errorf("the record has %d counts", got)
				}
				b.call("web").has(unitUp)
			})
		}
	}
	runOnBench(t, map[string]func(*bench){
		"a Service that is replaced by one with no opt-in wakes, though no controller saw that": func(b *bench) {
			b.asleep()
			b.addService("web", "web")
			b.restart()
			b.after(0).has("web=3").podsFollow().after(time.Minute).nothingIsWritten()
		},
		"a record that is replaced by an empty one wakes all": func(b *bench) {
			b.asUnit().asleep()
			b.editRecord(annotation.UnitName, func(s *record.Spec) { *s = record.Spec{Phase: record.Awake} }).after(0).has(unitUp)
		},
		"under a new controller that one is filled again": func(b *bench) {
			b.asUnit().asleep()
			b.editRecord(annotation.UnitName, func(s *record.Spec) { *s = record.Spec{Phase: record.Awake} }).restart()
			b.after(time.Minute).has(unitAsleep).call("web").has(unitUp)
		},
		"a Service that is deleted wakes, though no controller saw that": func(b *bench) {
			b.asleep()
			delete(b.services, "web")
			clear(b.placeholders)
			b.restart()
			b.after(time.Minute).has("web=3").nothingIsWritten()
		},
		"the record of an application that is deleted goes in the end": func(b *bench) {
			b.asleep()
			clear(b.services)
			clear(b.workloads)
			clear(b.placeholders)
			b.after(keepMissing + time.Minute).nothingIsWritten()
		},
		"a record of an earlier sleep does not overrule the Service": func(b *bench) {
			b.asleep()
			b.editRecord("web", func(s *record.Spec) { s.IdledAt, s.Restore = longAgo, countOf("web", 2) })
			b.after(time.Minute).call("web").has("web=3")
		},
		"a record that is emptied while the scaling down is on its way": func(b *bench) {
			b.asUnit().slow["worker to 0"] = true
			b.after(0).editRecord(annotation.UnitName, func(s *record.Spec) { *s = record.Spec{Phase: record.Awake} })
			b.used["web"] = true
			b.after(time.Second).land().podsFollow().after(time.Minute).has(unitUp)
		},
		"a Service that others have scaled down is deleted and made again": func(b *bench) {
			b.annotate("web", "idle-after=", "unidle=true")
			b.goDown("web")
			delete(b.services, "web")
			b.after(time.Minute).addService("web", "web", "unidle=true")
			b.call("web").has("web=3")
		},
		"the count of a kind that may not be scaled goes in the end with its Service": func(b *bench) {
			b.asleep()
			b.annotate("web", withRefusedKind)
			b.after(0)
			delete(b.services, "web")
			clear(b.placeholders)
			b.after(keepMissing + time.Minute).has("web=3").nothingIsWritten()
		},
		"a replaced Service still has its windows": func(b *bench) {
			b.asleep()
			b.addService("web", "web", "idle-after=10m", "awake=Thu 08:00-19:00 UTC")
			b.after(7 * time.Hour).has("web=0").after(time.Hour).has("web=3")
		},
	})
}

// A backup brings the objects back one by one, in any order, with new UIDs and no status.
func TestARestoreFromABackup(t *testing.T) {
	for seed := range uint64(40) {
		backup := newBench(t).asUnit()
		if seed%2 == 1 {
			backup.annotateNamespace("awake=Thu 00:02-23:00 UTC") // it is open during the restore
		}
		backup.asleep()
		b := newBench(t)
		b.api, b.now = newAPI(), backup.now.Add(time.Hour)
		b.defaults = backup.defaults
		steps := []func(){func() {
			if b.records[annotation.UnitName] == nil { // a restore leaves alone what exists
				b.editRecord(annotation.UnitName, func(s *record.Spec) { *s = backup.records[annotation.UnitName].Spec })
			}
		}}
		for name, s := range backup.services {
			steps = append(steps, func() {
				b.addService(name, name)
				b.change(name, s.Annotations)
			})
		}
		for _, w := range sortedValues(backup.workloads) {
			steps = append(steps, func() { b.editWorkload(w.Name, func(restored *workload.Workload) { *restored = *w }) })
		}
		rand.New(rand.NewPCG(seed, 0)).Shuffle(len(steps), func(i, j int) { steps[i], steps[j] = steps[j], steps[i] })
		for _, restore := range steps {
			restore()
			b.after(5 * time.Second).podsFollow()
		}
		b.after(time.Minute).podsFollow().call("web").after(time.Minute).has(unitUp)
		if t.Failed() {
			t.Fatal("seed ", seed)
		}
	}
}

func TestATenantGainsNothingByARecord(t *testing.T) {
	forced := func(s *record.Spec) {
		*s = record.Spec{Phase: record.Settling, IdledAt: start, Forced: true, Stopping: true, Restore: countOf("web", 3)}
	}
	runOnBench(t, map[string]func(*bench){
		"it stops nothing that has not opted in": func(b *bench) {
			b.addService("web", "web")
			b.editRecord("web", forced).after(time.Hour).has("web=3").nothingIsWritten()
		},
		"nor a workload of no Service": func(b *bench) {
			b.used["web"] = true
			b.scale("other", 2)
			b.editRecord("web", func(s *record.Spec) {
				*s = record.Spec{Phase: record.Asleep, IdledAt: start, Restore: countOf("other", 2)}
			})
			b.after(time.Hour).has("other=2 web=3")
		},
		"nor what a sleep by hand could not": func(b *bench) {
			b.editWorkload("web", func(w *workload.Workload) { w.Hazard = deletesVolumes })
			b.editRecord("web", forced).after(time.Hour).has("web=3")
		},
		"it starts no more than the limit, and no other kind": func(b *bench) {
			b.scale("other", 0)
			b.add(workload.Job, "job", 0)
			b.editRecord("forged", func(s *record.Spec) {
				s.Phase = record.Waking
				s.Restore = slices.Concat(countOf("other", 2e9), countOf("../../victim/deployments/web", 1), []annotation.Target{ref(workload.Job, "job").WithCount(1)})
			})
			b.used["web"] = true
			b.after(time.Hour).has("job=0 other=10 web=3")
		},
	})
}

func TestFaults(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"a leader that stalls in mid-sleep stops nothing after another has woken the unit": func(b *bench) {
			b.asUnit().slow["web to 0"] = true
			b.after(0).has("api=0 cron=0 retired=0 web=3 worker=0")
			stalled, late := b.machines, b.hanging
			b.restart()
			b.used["web"] = true
			b.podsFollow().podsFollow().has(unitUp).says("awake")
			b.machines, b.hanging = stalled, late
			b.land().after(time.Minute).has(unitUp)
		},
		"a sleep by hand that was refused does not come back with its record": func(b *bench) {
			b.used["web"] = true
			b.after(time.Minute).slow["record web: Settling"] = true
			write := b.idle().hanging["web"][0]
			clear(b.hanging)
			b.landed = map[string][]request.Result{"web": {{Action: write, Err: errors.New("the reply was lost")}}}
			b.slow["record web: Awake"] = true
			b.after(5 * time.Second).says("awake")
			b.do(write)
			b.land().after(time.Minute)
			if log := fmt.Sprint(b.log); strings.Contains(log, "web to 0") {
				b.t.Error(log)
			}
		},
		"a recorded workload that has gone does not call off each sleep": func(b *bench) {
			b.scale("rollout", 4)
			b.annotate("web", "idle-after=1m", "targets=rollout/rollout")
			b.asleep()
			delete(b.workloads, "rollout")
			b.annotate("web", "targets=")
			b.podsFollow().after(2 * time.Minute).has("web=0").says("asleep")
		},
		"a kind that may no longer be scaled is left to its owner": func(b *bench) {
			b.addService("web", "web", "unidle=true", "targets=other/other", "idled-at="+start.Format(time.RFC3339), `unidle-targets=[{"kind":"Other","name":"other","replicas":2}]`)
			b.ready["web"] = false
			b.call("web").after(time.Hour).says("awake: kind other may not be scaled")
			b.ready["web"] = true
			if b.after(time.Second); b.stored("web").Phase != annotation.NoPhase || len(b.records["web"].Spec.Restore) > 0 {
				b.t.Errorf("it still has %+v", b.records["web"].Spec)
			}
		},
		"a client's wake of a dependency goes first, though a new leader has just asked for it too": func(b *bench) {
			b.addApp("db", 1)
			b.annotate("web", "depends-on=db")
			b.asleep()
			b.editRecord("web", func(s *record.Spec) { s.Phase = record.Waking }).restart()
			b.slow["db to 1"] = true
			if got := b.call("web").hanging["db"][0].Priority; got != request.ForClient {
				b.t.Errorf("its priority is %d", got)
			}
		},
		"a count above the limit is not cut in silence": func(b *bench) {
			b.asleep()
			b.editRecord("web", func(s *record.Spec) { s.Restore = countOf("web", 30) })
			b.wakeByHand("web")
			b.has("web=0").says("waking: deployment/web has not been scaled up to 30: deployment/web slept with 30 replicas, which is more than --max-wake-replicas=10")
			b.after(0).did("web to 10, WakeRefused, Waking", "waking")
			b.podsFollow().says("awake: it woke, was used or was rolled out within 10m0s; deployment/web slept with 30 replicas, and was given only 10")
		},
		"an operator that resets the annotations is backed off from": func(b *bench) {
			b.underDefaults()
			for range 30 * 60 {
				b.annotate("web", "inherited=", "hold-chosen=", "idled-at=", "phase=", "unidle-targets=")
				b.behind = true // no node sees the annotations for long
				b.after(time.Second)
			}
			log := strings.Join(b.log, ", ")
			if writes := strings.Count(log, "web: "); writes > 30 || strings.Count(log, string(WritesUndone)) != 1 || strings.Contains(log, "web to 0") {
				b.t.Errorf("%d writes: %s", writes, log)
			}
			b.says("awake: annotating Service web is undone again and again, so the controller backs off")
			b.behind = false
			b.after(2 * time.Hour).has("web=0")
		},
		"one that does so while it sleeps wakes it": func(b *bench) {
			b.asleep()
			for range 5 {
				b.annotate("web", "idled-at=")
				b.after(time.Second)
			}
			b.has("web=3")
		},
		"a write that is always rejected is seldom repeated": func(b *bench) {
			b.underDefaults()
			b.denied["service/web"] = true
			if b.after(time.Hour); b.failures > 30 {
				b.t.Errorf("it was tried %d times", b.failures)
			}
			b.did("SleepRefused", "awake: service/web is denied")
		},
		"a large default is not copied": func(b *bench) {
			b.underDefaults("awake="+strings.Repeat("x", 200<<10), "probe-paths=/"+strings.Repeat("x", 200<<10), strings.Repeat("y", 60)+"="+strings.Repeat("x", 200<<10))
			b.after(time.Hour).has("web=3").inherits("web", `{"idle-after":"10m"}`)
			if size := len(record.Encode(b.records["web"])); size > 2000 {
				b.t.Errorf("the record has %d bytes", size)
			}
		},
		"text from a node stays text": func(b *bench) {
			b.nodes["node1"].obstacle = "it has\n\x1b[2J\u009bCilium\u202e"
			b.after(time.Minute).idle().after(time.Minute)
			texts := []string{b.records["web"].Status.Reason, b.records["web"].Status.Blockers[0].Message, b.records["web"].Status.LastRefusal.Message, b.events[0].Message}
			for _, text := range texts {
				if !strings.Contains(text, "it has [2J Cilium") || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
					b.t.Errorf("got %q", text)
				}
			}
		},
		"a node whose clock is ahead gets no more time for its first report": func(b *bench) {
			aggregator := reports.NewAggregator()
			for _, at := range []time.Duration{0, 50 * time.Second} { // its status is written again
				aggregator.SetNode("ahead", node("ahead", start.Add(time.Hour)), start.Add(at))
			}
			view := b.viewOf(aggregator, start.Add(time.Minute))
			if err := view.Problem(""); view.Holds(start, 1) || !strings.HasPrefix(fmt.Sprint(err), "node ahead has never reported") {
				b.t.Errorf("the problem is %v", err)
			}
		},
	})
}

func TestWhatACallStarts(t *testing.T) {
	for _, c := range []struct {
		selector    map[string]string
		annotations []string
		want        string
	}{
		{map[string]string{"app": "web", "colour": "blue"}, nil, "blue=1 db=0 green=0"},
		{map[string]string{appsv1.StatefulSetPodNameLabel: "db-0"}, nil, "blue=0 db=1 green=0"},
		{map[string]string{"app": "db", appsv1.PodIndexLabel: "1"}, nil, "blue=0 db=1 green=0"},
		{map[string]string{"app": "web"}, nil, "blue=0 db=0 green=0"},
		{map[string]string{"app": "web"}, []string{"targets=deployment/blue,deployment/green"}, "blue=1 db=0 green=1"},
		{map[string]string{"app": "db"}, []string{"targets=none"}, "blue=0 db=0 green=0"},
		{map[string]string{"app": "web"}, []string{`unidle-targets=[{"kind":"Deployment","name":"green","replicas":99}]`}, "blue=0 db=0 green=10"},
		{map[string]string{"app": "db"}, []string{`unidle-targets=[{"kind":"Deployment","name":"deleted","replicas":3}]`}, "blue=0 db=1 green=0"},
		{map[string]string{"app": "db"}, []string{`unidle-targets=[{"kind":"Deployment","group":"evil.io","name":"blue"}]`}, "blue=0 db=0 green=0"},
	} {
		b := newBench(t)
		b.api = newAPI()
		for _, colour := range []string{"blue", "green"} {
			b.editWorkload(colour, func(w *workload.Workload) { w.PodLabels = map[string]string{"app": "web", "colour": colour} })
		}
		b.editWorkload("db", func(w *workload.Workload) { w.Kind = workload.StatefulSet })
		b.addService("web", "web", append(c.annotations, "unidle=true")...)
		b.editService("web", func(s *corev1.ServiceSpec) { s.Selector = c.selector })
		b.call("web").has(c.want)
	}
}

func TestAHazardOfAnOwnedWorkloadKeepsItsOwnerUp(t *testing.T) {
	b := newBench(t)
	b.scale("rollout", 4)
	b.editWorkload("web", func(w *workload.Workload) { w.Owner, w.Hazard = ref(rollouts, "rollout"), deletesVolumes })
	b.annotate("web", "targets=rollout/rollout")
	b.after(time.Hour).has("rollout=4 web=3").says("awake: scaling deployment/web to zero would delete its volumes")
	b.editWorkload("web", func(w *workload.Workload) { w.Owner = ref(rollouts, "another") })
	b.after(0).has("rollout=0 web=3")
}
