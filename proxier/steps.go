package proxier

import (
	"context"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A longWrite is a change that is too large for one transaction. The loop makes one step of one of them in each
// turn, after the other changes, so none of those waits for more than a step.
type longWrite struct {
	plan.Change
	steps []func(context.Context) error
	// addresses are the old and the new ones, any of which may be in the kernel.
	addresses map[rules.Address]bool
	// began is its first turn, and since the last commit before that.
	began, since time.Time
}

// eachAddress passes on what only one Service can have in the kernel. A cluster IP comes with no port too.
func eachAddress(p *plan.Plan, do func(rules.Address)) {
	if p == nil {
		return
	}
	for _, ip := range p.ClusterIPs {
		do(rules.Address{IP: ip})
	}
	for _, port := range p.Ports {
		for _, f := range port.Frontends {
			do(f.Address)
		}
	}
}

func (l *Loop) isBeingWritten(name rules.Name) bool {
	return slices.ContainsFunc(l.longWrites, func(w *longWrite) bool { return w.Name == name })
}

// takeWritable starts a long write for each pending change that needs one, and returns those that can be
// committed now. The rest wait for a long write to end.
func (l *Loop) takeWritable(backend rules.Backend, now time.Time) []plan.Change {
	stepper, canStep := backend.(rules.Stepper)
	if l.rewrite || !canStep {
		return slices.AppendSeq(make([]plan.Change, 0, len(l.pending)), maps.Values(l.pending))
	}
	var ready []plan.Change
	steps := map[rules.Name][]func(context.Context) error{}
	for name, c := range l.pending {
		if l.isBeingWritten(name) {
			continue
		}
		ready = append(ready, c)
		if s := stepper.Steps(rulesOf(c)); len(s) > 0 {
			steps[name] = s
		}
	}
	if len(steps)+len(l.longWrites) == 0 {
		return ready
	}

	// No two Services may have one address in the kernel. So a change that takes one over is committed with the
	// change that gives it up, or after that.
	givers := giversOf(ready)
	var rest []plan.Change
	for _, c := range ready {
		if steps[c.Name] != nil && len(givers[c.Name]) == 0 && !l.takesFromLongWrite(c) {
			l.startLongWrite(c, steps[c.Name], now)
		} else {
			rest = append(rest, c)
		}
	}
	waits := map[rules.Name]bool{}
	awaitsLongWrite := false
	for _, c := range rest {
		takes := l.takesFromLongWrite(c)
		awaitsLongWrite = awaitsLongWrite || takes
		waits[c.Name] = takes || steps[c.Name] != nil
	}
	awaitsGiver := spreadWaiting(waits, givers)
	if !awaitsLongWrite && !awaitsGiver {
		return rest // any that wait do so for each other, as when two Services swap addresses
	}
	return slices.DeleteFunc(rest, func(c plan.Change) bool { return waits[c.Name] })
}

// giversOf returns, for each change, the others whose Services still have one of its addresses in the kernel.
func giversOf(changes []plan.Change) map[rules.Name][]rules.Name {
	owners := map[rules.Address]rules.Name{}
	for _, c := range changes {
		eachAddress(c.Old, func(a rules.Address) { owners[a] = c.Name })
	}
	givers := map[rules.Name][]rules.Name{}
	for _, c := range changes {
		eachAddress(c.New, func(a rules.Address) {
			if owner, owned := owners[a]; owned && owner != c.Name && !slices.Contains(givers[c.Name], owner) {
				givers[c.Name] = append(givers[c.Name], owner)
			}
		})
	}
	return givers
}

// spreadWaiting has each change wait whose giver does. It reports whether one that waits has a giver that does not.
func spreadWaiting(waits map[rules.Name]bool, givers map[rules.Name][]rules.Name) (awaitsGiver bool) {
	for spreading := true; spreading; {
		spreading = false
		awaitsGiver = false
		for taker := range givers {
			for _, giver := range givers[taker] {
				spreading = spreading || waits[giver] && !waits[taker]
				waits[taker] = waits[taker] || waits[giver]
				awaitsGiver = awaitsGiver || waits[taker] && !waits[giver]
			}
		}
	}
	return awaitsGiver
}

func (l *Loop) takesFromLongWrite(c plan.Change) (takes bool) {
	for _, w := range l.longWrites {
		eachAddress(c.New, func(a rules.Address) { takes = takes || w.addresses[a] })
	}
	return takes
}

func (l *Loop) startLongWrite(c plan.Change, steps []func(context.Context) error, now time.Time) {
	klog.V(2).InfoS("Writing a large change in steps", "service", c.Name, "steps", len(steps))
	w := &longWrite{Change: c, steps: steps, addresses: map[rules.Address]bool{}, began: now, since: l.lastCommit}
	eachAddress(c.Old, func(a rules.Address) { w.addresses[a] = true })
	eachAddress(c.New, func(a rules.Address) { w.addresses[a] = true })
	delete(l.pending, c.Name)
	l.longWrites = append(l.longWrites, w)
	l.metrics.longWrites.Set(float64(len(l.longWrites)))
	l.committing(plan.Commit{Node: l.planner.NodeRules(), Changes: []plan.Change{c}})
}

// step makes one step of the long write whose turn it is.
func (l *Loop) step(ctx context.Context) {
	w := l.longWrites[0]
	if err := w.steps[0](ctx); err != nil {
		l.failed(ctx, err, w.began, false)
		return
	}
	w.steps = w.steps[1:]
	l.longWrites = slices.Delete(l.longWrites, 0, 1)
	if len(w.steps) > 0 {
		l.longWrites = append(l.longWrites, w)
		l.status.progressed()
		return
	}
	l.metrics.longWrites.Set(float64(len(l.longWrites)))
	l.planner.RestartWakeTimersOf(w.Name, w.since, time.Now())
	l.committed(plan.Commit{Node: l.planner.NodeRules(), Changes: []plan.Change{w.Change}}, w.began)
}

// abandonLongWrites makes their changes pending again, ahead of a write of everything.
func (l *Loop) abandonLongWrites() {
	for _, w := range l.longWrites {
		later, changedAgain := l.pending[w.Name]
		l.pending[w.Name] = w.Change
		if changedAgain {
			l.addPending(later)
		}
	}
	l.longWrites = nil
	l.metrics.longWrites.Set(0)
}

// unwritten returns the latest plans that are not in the kernel yet.
func (l *Loop) unwritten() (plans []*plan.Plan) {
	for _, w := range l.longWrites {
		plans = append(plans, w.New)
	}
	for _, c := range l.pending {
		plans = append(plans, c.New)
	}
	return slices.DeleteFunc(plans, func(p *plan.Plan) bool { return p == nil })
}
