package agent

import (
	"context"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler"
)

type recordingPart struct {
	name  string
	calls *[]string
}

func (p recordingPart) Committed(plan.Commit)   { *p.calls = append(*p.calls, p.name+" after") }
func (recordingPart) Run(context.Context) error { return nil }

type recordingEarlyPart struct{ recordingPart }

func (p recordingEarlyPart) Committing(plan.Commit) { *p.calls = append(*p.calls, p.name+" before") }

func TestPartsHearOfACommitInTheirOrder(t *testing.T) {
	var calls []string
	all := parts{recordingEarlyPart{recordingPart{"a", &calls}}, recordingPart{"b", &calls}, recordingEarlyPart{recordingPart{"c", &calls}}}
	all.Committing(plan.Commit{})
	all.Committed(plan.Commit{})
	if want := []string{"a before", "c before", "a after", "b after", "c after"}; !slices.Equal(calls, want) {
		t.Errorf("got %q, want %q", calls, want)
	}
}

func named(name string) rules.Name { return rules.Name{Namespace: "default", Name: name} }

func TestTheUnidlerForgetsWhatCanNoLongerSleep(t *testing.T) {
	sleeper := &plan.Plan{UID: "1", Sleep: &plan.Sleep{HoldTimeout: time.Minute, ReleaseDelay: time.Second, IdledAt: time.Unix(5, 0)}}
	got := ForUnidler(plan.Commit{Changes: []plan.Change{
		{Name: named("opted-in"), New: sleeper},
		{Name: named("opted-out"), Old: sleeper, New: &plan.Plan{}},
		{Name: named("deleted"), Old: sleeper},
	}})
	want := unidler.Changes{
		named("opted-in"):  {UID: "1", HoldTimeout: time.Minute, ReleaseDelay: time.Second, IdledAt: time.Unix(5, 0)},
		named("opted-out"): nil,
		named("deleted"):   nil,
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestHealthCheckPortsFollowTheirServices(t *testing.T) {
	checked := &plan.Plan{UID: "1"}
	checked.HealthPort = 32000
	checked.Health[rules.IPv6] = plan.Health{Served: true, Endpoints: 2}
	got := forHealthPorts(plan.Commit{Changes: []plan.Change{
		{Name: named("new"), New: checked},
		{Name: named("no-longer-local"), Old: checked, New: &plan.Plan{}},
		{Name: named("deleted"), Old: checked},
		{Name: named("plain"), Old: &plan.Plan{}, New: &plan.Plan{}},
	}})
	want := []healthcheck.Service{
		{Name: named("new"), UID: "1", Port: 32000, Endpoints: map[rules.Family]int{rules.IPv6: 2}},
		{Name: named("no-longer-local")},
		{Name: named("deleted")},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
