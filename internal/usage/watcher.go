// Package usage finds out from conntrack which Services are in use on this node, and reports it.
// Reading the table now and then costs a warm Service's packets nothing. It must not decide when a
// Service sleeps.
package usage

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/host"
	"github.com/wakeproxy/wakeproxy/internal/report"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// longestScanPeriod is half the time for which conntrack remembers a connection that was reset.
const longestScanPeriod = 5 * time.Second

// A Watcher follows the Services that have idle-after, and those being put to sleep by hand.
type Watcher struct {
	interval time.Duration
	write    func(context.Context, report.Report)
	canHold  func() bool
	// reportNow asks for a report ahead of its time.
	reportNow chan struct{}

	mu       sync.Mutex
	node     rules.Node
	services map[rules.Name]*service
}

type service struct {
	plan *plan.Plan
	// quietSince is its last use or, unless used is set, when the watch began.
	quietSince time.Time
	used       bool
}

// NewWatcher returns a Watcher that calls write once in each interval. canHold reports whether the
// unidler has its port and its queue.
func NewWatcher(interval time.Duration, write func(context.Context, report.Report), canHold func() bool) *Watcher {
	return &Watcher{interval: interval, write: write, canHold: canHold, reportNow: make(chan struct{}, 1), services: map[rules.Name]*service{}}
}

// Committed notes which Services to watch.
func (w *Watcher) Committed(c plan.Commit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.node = c.Node
	for _, change := range c.Changes {
		p := change.New
		s := w.services[change.Name]
		if reporting(p) == plan.ReportAtOnce && reporting(change.Old) != plan.ReportAtOnce {
			select {
			case w.reportNow <- struct{}{}:
			default:
			}
		}
		switch {
		case reporting(p) == plan.NeverReport:
			delete(w.services, change.Name)
		case s == nil || s.plan.UID != p.UID || !s.plan.Sleep.IdledAt.IsZero() && p.Sleep.IdledAt.IsZero():
			// After a wake the Service gets a whole period, whoever woke it.
			w.services[change.Name] = &service{plan: p, quietSince: time.Now()}
		default:
			s.plan = p
		}
	}
}

func reporting(p *plan.Plan) plan.Reporting {
	if p == nil || p.Sleep == nil {
		return plan.NeverReport
	}
	return p.Sleep.Report
}

// Run scans and reports until ctx ends. It does neither while it follows no Service.
func (w *Watcher) Run(ctx context.Context) error {
	// At least two scans to a report keep a sleep within three intervals of when it is due.
	scans := max(2, int((w.interval+longestScanPeriod-1)/longestScanPeriod))
	tick := time.NewTicker(w.interval / time.Duration(scans))
	defer tick.Stop()
	var memory sightings
	for n := 1; ; n++ {
		select {
		case <-ctx.Done():
			return nil
		case <-tick.C:
		case <-w.reportNow:
			n = 0
		}
		w.mu.Lock()
		node := w.node
		followed := len(w.services)
		var plans []*plan.Plan
		for _, s := range w.services {
			// Every node's every report goes into etcd, so it leaves out what nobody reads.
			if reporting(s.plan) != plan.ReportLater {
				plans = append(plans, s.plan)
			}
		}
		w.mu.Unlock()
		if followed == 0 {
			memory = nil
			continue
		}

		var err error
		sc := newScan(node, plans, host.Addresses(), memory, time.Now())
		if len(plans) > 0 {
			err = conntrack.Walk(sc.see)
		}
		memory = sc.sightings
		if err != nil {
			klog.ErrorS(err, "Could not look for use; every Service counts as used")
		}
		r := w.note(plans, func(p *plan.Plan) bool { return err != nil || sc.used[p] }, sc.now)
		if n%scans == 0 {
			writeCtx, cancel := context.WithTimeout(ctx, w.interval)
			w.write(writeCtx, r) // the next report is the retry
			cancel()
		}
	}
}

// note takes in a scan that began at a time, with the plans that were committed by then.
func (w *Watcher) note(plans []*plan.Plan, used func(*plan.Plan) bool, began time.Time) report.Report {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := report.Report{Interval: report.MillisOf(w.interval), Services: map[string]report.Service{}}
	for _, p := range plans {
		s := w.services[p.Name]
		if s == nil {
			continue
		}
		if used(p) {
			s.quietSince = time.Now()
			s.used = true
		}
		entry := report.Service{Quiet: report.MillisOf(max(0, began.Sub(s.quietSince))), Used: s.used, CannotHold: p.Sleep.CannotHold || !w.canHold()}
		if !p.Sleep.IdledAt.IsZero() {
			entry.IdledAt = p.Sleep.IdledAt.Unix()
		}
		r.Services[p.String()] = entry
	}
	return fit(r)
}

// fit leaves out Services of the namespaces that have most, until the report is small enough. They
// then stay awake, and their status says that the node does not report them.
func fit(r report.Report) report.Report {
	const perService = len(`"":{"quietMs":99999999999,"used":true,"idledAt":9999999999},`)
	names := slices.Sorted(maps.Keys(r.Services))
	rank := map[string]int{}
	counts := map[string]int{}
	for _, name := range names {
		namespace, _, _ := strings.Cut(name, "/")
		counts[namespace]++
		rank[name] = counts[namespace]
	}
	slices.SortStableFunc(names, func(a, b string) int { return rank[a] - rank[b] })
	size := 100
	for _, name := range names {
		size += len(name) + perService
		if r.Services[name].CannotHold {
			size += len(`,"cannotHold":true`)
		}
		if size > report.MaxSize {
			delete(r.Services, name)
		}
	}
	return r
}
