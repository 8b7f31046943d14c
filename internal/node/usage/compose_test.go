package usage

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

var (
	start    = time.Unix(1e9, 0)
	node     = report.Report{Interval: 10_000, Watched: 1 << 30}
	busyNow  = report.Service{Used: true, Client: netip.MustParseAddr("fd00:1111:2222:3333:4444:5555:6666:7777")}
	longIdle = report.Service{Quiet: 1 << 30}
)

func findings(count int, f Finding) (all []Finding) {
	for i := range count {
		f.Name = fmt.Sprintf("%s/%05d", strings.Repeat("n", 63), i)
		f.IdleAfter = time.Hour
		all = append(all, f)
	}
	return all
}

func TestWhenANodeSpeaks(t *testing.T) {
	hosted := Finding{Service: longIdle, Hosted: true}
	for name, c := range map[string]struct {
		before, after Finding
		edit          func(*report.Report, *Composer)
		due           bool
	}{
		"with no news":                     {hosted, hosted, nil, false},
		"its pod is still in use":          {Finding{Service: busyNow, Hosted: true}, Finding{Service: report.Service{Used: true, Quiet: 900}, Hosted: true}, nil, false},
		"its pod comes into use":           {hosted, Finding{Service: busyNow, Hosted: true}, nil, true},
		"its pod falls idle":               {Finding{Service: report.Service{Quiet: 3_599_000}, Hosted: true}, hosted, nil, true},
		"its pod goes":                     {hosted, Finding{Service: longIdle}, nil, true},
		"another node's pod is used":       {Finding{Service: longIdle}, Finding{Service: busyNow}, nil, false},
		"a sleep begins":                   {Finding{Service: longIdle}, Finding{Service: longIdle, Settling: 7}, nil, true},
		"it sees a use after it confirmed": {Finding{Service: longIdle, Settling: 7}, Finding{Service: busyNow, Settling: 7}, nil, true},
		"a sleep ends":                     {Finding{Service: longIdle, Settling: 7}, Finding{Service: longIdle}, nil, false},
		"it has missed something":          {hosted, hosted, func(r *report.Report, _ *Composer) { r.Watched = 0 }, true},
		"it can no longer hold":            {hosted, hosted, func(r *report.Report, _ *Composer) { r.CannotHold = true }, true},
		"its last report was lost":         {hosted, hosted, func(_ *report.Report, c *Composer) { c.Lost() }, true},
	} {
		composer := NewComposer()
		if _, due := composer.Compose(node, findings(1, c.before), start); !due {
			t.Errorf("%s: the first report is not due", name)
		}
		next := node
		if c.edit != nil {
			c.edit(&next, composer)
		}
		if _, due := composer.Compose(next, findings(1, c.after), start.Add(10*time.Second)); due != c.due {
			t.Errorf("%s: due is %v", name, due)
		}
	}
}

func TestHeartbeatsTellOfEveryUseInTurn(t *testing.T) {
	composer := NewComposer()
	all := findings(4*maxAlsoUsed, Finding{Service: busyNow})
	told := map[string]report.Service{}
	var written []int
	for i := range 4 * report.HeartbeatIntervals {
		if r, due := composer.Compose(node, all, start.Add(time.Duration(i)*9990*time.Millisecond)); due {
			written = append(written, i)
			maps.Copy(told, r.AlsoUsed)
		}
	}
	if !slices.Equal(written, []int{0, 5, 10, 15}) || len(told) != len(all) {
		t.Errorf("it wrote in the intervals %v, of %d Services", written, len(told))
	}
}

func TestAReportConfirmsOnlyWhatItHasRoomToObjectTo(t *testing.T) {
	all := findings(2000, Finding{Service: longIdle})
	for i := range all {
		all[i].Settling = report.ServiceVersion(5000 - i)
	}
	composer := NewComposer()
	if r, _ := composer.Compose(node, all, start); r.Confirms != 5000 || len(r.Encode()) > 100 {
		t.Errorf("with no objection it is %s", r.Encode())
	}
	for _, users := range []int{maxObjections, maxObjections + 1, len(all)} {
		for i := range users {
			all[len(all)-1-i].Service = busyNow
		}
		r, due := composer.Compose(node, all, start)
		for _, f := range all {
			if _, objects := r.Services[f.Name]; f.Used && !objects && f.Settling <= r.Confirms {
				t.Fatalf("it confirms %d, and does not object to %d", r.Confirms, f.Settling)
			}
		}
		if len(r.Services) != maxObjections || r.Confirms < 3000+maxObjections || due != (users <= maxObjections+1) {
			t.Errorf("with %d in use it has %d objections, confirms %d, and due is %v", users, len(r.Services), r.Confirms, due)
		}
	}
}

func TestAFullReportHasThoseThatCanSleep(t *testing.T) {
	all := findings(10_000, Finding{Service: busyNow, Hosted: true})
	last := &all[len(all)-1]
	last.Service = longIdle
	r, _ := NewComposer().Compose(node, all, start)
	if _, listed := r.Services[last.Name]; !listed {
		t.Error("the one that is idle is left out")
	}
	if size := len(r.Encode()); size > report.MaxSize || size < report.MaxSize*3/4 {
		t.Errorf("it has %d bytes", size)
	}
}

func TestABreakInTheScansEndsTheQuiet(t *testing.T) {
	p := &plan.Plan{Service: rules.Service{Name: rules.Name{Namespace: "shop", Name: "web"}}, Sleep: &plan.Sleep{}}
	for name, c := range map[string]struct {
		pause, took time.Duration
		failure     error
		want        time.Duration
	}{
		"none":              {5 * time.Second, time.Second, nil, 5 * time.Second},
		"a scan comes late": {11 * time.Second, 0, nil, 0},
		"a scan is slow":    {5 * time.Second, 6 * time.Second, nil, 0},
		"a scan fails":      {5 * time.Second, 0, errors.New("failed"), 0},
	} {
		w := NewWatcher(Config{CanHold: func() bool { return true }, Obstacle: func() string { return "" }})
		w.watchingSince = start
		w.services[p.Name] = &service{plan: p, quietSince: start}
		w.note(&scan{now: start}, []*plan.Plan{p}, nil, start)
		began := start.Add(c.pause)
		r, found := w.note(&scan{now: began}, []*plan.Plan{p}, c.failure, began.Add(c.took))
		if r.Watched.Duration() != c.want || found[0].Quiet.Duration() != c.want {
			t.Errorf("%s: it has watched for %v ms, with %v ms of quiet; want %v", name, r.Watched, found[0].Quiet, c.want)
		}
	}
}

func TestAWakeEndsTheQuiet(t *testing.T) {
	name := rules.Name{Namespace: "shop", Name: "web"}
	for phase, c := range map[string]struct {
		was      plan.Sleep
		restarts bool
	}{
		"awake":    {plan.Sleep{Watch: watched.Service{Report: watched.ReportRegularly}}, false},
		"settling": {plan.Sleep{IdledAt: start, Watch: watched.Service{Report: watched.ReportRegularly, SettlingVersion: "7"}}, false},
		"forced":   {plan.Sleep{IdledAt: start, Watch: watched.Service{Report: watched.ReportAtOnce, SettlingVersion: "7"}}, true},
		"asleep":   {plan.Sleep{IdledAt: start, Watch: watched.Service{Report: watched.ReportLater}}, true},
		"waking":   {plan.Sleep{IdledAt: start, Watch: watched.Service{Report: watched.ReportRegularly}}, true},
	} {
		w := NewWatcher(Config{})
		w.services[name] = &service{plan: &plan.Plan{Sleep: &c.was}, quietSince: start}
		awake := &plan.Plan{Sleep: &plan.Sleep{Watch: watched.Service{Report: watched.ReportRegularly}}}
		w.Committed(plan.Commit{Changes: []plan.Change{{Name: name, New: awake}}})
		if restarted := !w.services[name].quietSince.Equal(start); restarted != c.restarts {
			t.Errorf("from %s to awake, the quiet starts again: %v, want %v", phase, restarted, c.restarts)
		}
	}
}

// A large Service's rules can be committed after those of a small one that began to settle later.
func TestNoSleepIsConfirmedWhileItsRulesAreBeingWritten(t *testing.T) {
	settling := func(name, version string) *plan.Plan {
		return &plan.Plan{
			Service: rules.Service{Name: rules.Name{Name: name}},
			Sleep:   &plan.Sleep{Watch: watched.Service{Report: watched.ReportRegularly, IdleAfter: time.Hour, SettlingVersion: version}},
		}
	}
	large, small := settling("large", "10"), settling("small", "11")
	w := NewWatcher(Config{Interval: time.Second, CanHold: func() bool { return true }, Obstacle: func() string { return "" }})
	for _, c := range []struct {
		commit plan.Commit
		want   report.ServiceVersion
	}{
		{plan.Commit{Changes: []plan.Change{{Name: small.Name, New: small}}, Unwritten: []*plan.Plan{large}}, 9},
		{plan.Commit{Changes: []plan.Change{{Name: large.Name, New: large}}}, 11},
	} {
		w.Committed(c.commit)
		w.look(true)
		if got := (<-w.unwritten).Confirms; got != c.want {
			t.Errorf("with %d unwritten it confirms %d, want %d", len(c.commit.Unwritten), got, c.want)
		}
	}
}

func TestANodeReportsWhatSleepsAndCannotBeHeld(t *testing.T) {
	w := NewWatcher(Config{Interval: time.Second, CanHold: func() bool { return true }, Obstacle: func() string { return "" }})
	var commit plan.Commit
	for name, cannotHold := range map[string]bool{"held": false, "refused": true} {
		p := &plan.Plan{Sleep: &plan.Sleep{Watch: watched.Service{Report: watched.ReportLater, CannotHold: cannotHold}}}
		p.Name = rules.Name{Namespace: "shop", Name: name}
		commit.Changes = append(commit.Changes, plan.Change{Name: p.Name, New: p})
	}
	w.Committed(commit)
	w.look(true)
	if got, want := (<-w.unwritten).Services, (map[string]report.Service{"shop/refused": {CannotHold: true}}); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
