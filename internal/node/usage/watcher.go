// Package usage finds out from conntrack which Services are in use on this node, and reports it.
// Reading the table now and then costs a warm Service's packets nothing. It must not decide when a
// Service sleeps.
package usage

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/keepalive"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/tap"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// shortestEntry is the time for which conntrack remembers a connection that was reset. One can come
	// and go unseen between two scans that are further apart.
	shortestEntry     = 10 * time.Second
	longestScanPeriod = shortestEntry / 2
	// earlyReportPause is the least time between two reports that come ahead of their interval.
	earlyReportPause = time.Second
)

// Config is the parts and settings of a Watcher.
type Config struct {
	Interval  time.Duration
	ProxyName string
	// Write stores a report.
	Write func(context.Context, report.Report) error
	// CanHold reports whether the unidler has its port and its queue.
	CanHold func() bool
	// Callers may be nil.
	Callers *Callers
	// Release is the agent's version.
	Release string
	// Obstacle says why the node's other proxy keeps it from holding, or returns "".
	Obstacle func() string
	// SawWindowScale, unless it is nil, is told by how much the pods of a port scale their TCP windows.
	SawWindowScale func(service rules.Name, port string, shift uint8)
}

// A Watcher follows the Services that have idle-after, and those being put to sleep by hand.
type Watcher struct {
	config Config
	// reportNow asks for a report ahead of its time.
	reportNow chan struct{}
	// podsChanged asks for the taps to be set, so that a new pod's first requests are seen.
	podsChanged chan struct{}
	// unwritten has the latest report, until the writer takes it. writeFailed is set by the writer.
	unwritten   chan report.Report
	writeFailed atomic.Bool

	// Only Run touches these. lastScan is when the last one began, or zero if there was nothing to look for.
	composer  *Composer
	taps      *tap.Taps
	flows     conntrack.Finder
	clients   *keepalive.Checker
	sightings sightings
	lastScan  time.Time

	mu       sync.Mutex
	node     rules.Node
	services map[rules.Name]*service
	// notYetHeld has the Services that settle, and whose rules were still being written at the last commit.
	notYetHeld []Finding
	// watchingSince is the first commit, or else the last time at which use may have been missed.
	watchingSince time.Time
}

type service struct {
	plan *plan.Plan
	// quietSince is its last use or, if client is invalid, when the watch began.
	quietSince time.Time
	client     netip.Addr
	newcomers  newcomers
}

// NewWatcher returns a Watcher.
func NewWatcher(c Config) *Watcher {
	w := &Watcher{
		podsChanged: make(chan struct{}, 1),
		config:      c,
		reportNow:   make(chan struct{}, 1),
		unwritten:   make(chan report.Report, 1),
		composer:    NewComposer(),
		clients:     keepalive.New(),
		services:    map[rules.Name]*service{},
	}
	w.taps = tap.New(w.askForReport)
	return w
}

// Committed notes which Services to watch.
func (w *Watcher) Committed(c plan.Commit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	w.node = c.Node
	if w.watchingSince.IsZero() {
		w.watchingSince = now
		w.askForReport() // a sleep may be waiting for this node
	}
	if len(w.notYetHeld) > 0 {
		w.askForReport() // a sleep may have been waiting for one of them
	}
	w.notYetHeld = nil
	for _, p := range c.Unwritten {
		if p.Sleep != nil && p.Sleep.Watch.SettlingVersion != "" {
			w.notYetHeld = append(w.notYetHeld, Finding{Name: p.String(), Settling: report.ServiceVersionOf(p.Sleep.Watch.SettlingVersion), Unwritten: true})
		}
	}
	for _, change := range c.Changes {
		p := change.New
		s := w.services[change.Name]
		if reporting(p) == watched.ReportAtOnce && reporting(change.Old) != watched.ReportAtOnce {
			w.askForReport()
		}
		if reporting(p) != watched.NeverReport && len(p.Sleep.Watch.Tapped) > 0 {
			signal(w.podsChanged)
		}
		switch {
		case reporting(p) == watched.NeverReport:
			delete(w.services, change.Name)
		case s == nil || s.plan.UID != p.UID || hasWoken(s.plan.Sleep, p.Sleep):
			// After a wake the Service gets a whole period, whoever woke it.
			w.services[change.Name] = &service{plan: p, quietSince: now}
		default:
			s.plan = p
		}
	}
}

// hasWoken leaves out a sleep that was called off while it settled, as the watch went on through that.
func hasWoken(was, is *plan.Sleep) bool {
	wasSettling := was.Watch.SettlingVersion != "" && was.Watch.Report == watched.ReportRegularly
	return !was.IdledAt.IsZero() && is.IdledAt.IsZero() && !wasSettling
}

func (w *Watcher) askForReport() { signal(w.reportNow) }

func signal(oneSlot chan<- struct{}) {
	select {
	case oneSlot <- struct{}{}:
	default:
	}
}

func reporting(p *plan.Plan) watched.Reporting {
	if p == nil || p.Sleep == nil {
		return watched.NeverReport
	}
	return p.Sleep.Watch.Report
}

// Run scans and reports until ctx ends. It does neither while it follows no Service.
func (w *Watcher) Run(ctx context.Context) error {
	var writer sync.WaitGroup
	defer writer.Wait()
	defer w.taps.Close()
	defer w.flows.Close()
	defer w.clients.Close()
	writer.Go(func() { w.writeReports(ctx) })

	// At least two scans to a report keep a sleep within three intervals of when it is due.
	scans := max(2, int((w.config.Interval+longestScanPeriod-1)/longestScanPeriod))
	tick := time.NewTicker(w.config.Interval / time.Duration(scans))
	defer tick.Stop()
	reportNow := w.reportNow
	var pauseOver <-chan time.Time
	for ticks := 0; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick.C:
			ticks++
			w.look(ticks%scans == 0)
		case <-reportNow:
			reportNow = nil
			pauseOver = time.After(earlyReportPause)
			w.look(true)
		case <-w.podsChanged:
			w.mu.Lock()
			plans := w.awakePlans()
			w.mu.Unlock()
			w.taps.Set(podsToTap(plans))
		case <-pauseOver:
			reportNow = w.reportNow
		}
	}
}

// writeReports runs apart from the scans, which must not wait for the API server.
func (w *Watcher) writeReports(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case r := <-w.unwritten:
			writeCtx, cancel := context.WithTimeout(ctx, max(w.config.Interval, shortestEntry))
			if w.config.Write(writeCtx, r) != nil {
				w.writeFailed.Store(true)
			}
			cancel()
		}
	}
}

// awakePlans needs the lock.
func (w *Watcher) awakePlans() (plans []*plan.Plan) {
	for _, s := range w.services {
		if reporting(s.plan) != watched.ReportLater {
			plans = append(plans, s.plan)
		}
	}
	return plans
}

// unwakeable returns the Services that sleep, and whose clients this node would refuse. It needs the lock.
func (w *Watcher) unwakeable() (findings []Finding) {
	for _, s := range w.services {
		if reporting(s.plan) == watched.ReportLater && s.plan.Sleep.Watch.CannotHold {
			findings = append(findings, Finding{Name: s.plan.String(), Service: report.Service{CannotHold: true}, Asleep: true})
		}
	}
	return findings
}

// look scans once, and if it may, passes a report to the writer.
func (w *Watcher) look(mayReport bool) {
	w.mu.Lock()
	node := w.node
	followed := len(w.services)
	unscanned := slices.Concat(w.notYetHeld, w.unwakeable())
	plans := w.awakePlans()
	w.mu.Unlock()
	w.taps.Set(podsToTap(plans))
	if followed == 0 {
		w.clients.Step(nil, nil, time.Now())
		w.sightings = nil
		w.lastScan = time.Time{}
		return
	}

	var err error
	sc := newScan(node, plans, host.Addresses(), w.sightings, time.Now())
	sc.presence = w.clients.Listen(sc.now)
	if len(plans) > 0 {
		err = sc.walk()
		sc.resolveHandshakes(awaitHandshakes, w.isAborted)
		sc.resolveDoubts(w.taps.Judge(sc.states))
	}
	w.clients.Step(sc.checked, sc.clientsToCheck(), sc.now)
	if w.config.SawWindowScale != nil {
		sc.tellShifts(plans, w.config.SawWindowScale)
	}
	r, findings := w.note(sc, plans, err, time.Now())
	if !mayReport {
		return
	}
	if w.writeFailed.Swap(false) {
		w.composer.Lost()
	}
	findings = append(findings, unscanned...)
	slices.SortFunc(findings, func(a, b Finding) int { return strings.Compare(a.Name, b.Name) })
	if r, due := w.composer.Compose(r, findings, sc.now); due {
		select {
		case <-w.unwritten:
		default:
		}
		w.unwritten <- r
	}
}

// note takes in a scan, with the plans that were committed when it began. It returns the node's own
// part of a report, and what it knows of those Services.
func (w *Watcher) note(sc *scan, plans []*plan.Plan, failure error, ended time.Time) (report.Report, []Finding) {
	if gap := ended.Sub(w.lastScan); failure == nil && !w.lastScan.IsZero() && gap > shortestEntry {
		failure = fmt.Errorf("two scans of the conntrack table took %v from the start of one to the end of the next", gap.Round(time.Second))
	}
	w.sightings = sc.sightings
	w.lastScan = sc.now

	w.mu.Lock()
	defer w.mu.Unlock()
	if failure != nil {
		klog.ErrorS(failure, "Use may have been missed, so the idle time starts again")
		w.watchingSince = ended
	}
	age := func(t time.Time) report.Millis { return report.MillisOf(max(0, sc.now.Sub(t))) }
	r := report.Report{
		Release:   w.config.Release,
		Callers:   w.config.Callers.recent(ended),
		Interval:  report.MillisOf(w.config.Interval),
		Watched:   age(w.watchingSince),
		ProxyName: w.config.ProxyName,
		Obstacle:  w.config.Obstacle(),
	}
	r.CannotHold = !w.config.CanHold() || r.Obstacle != ""
	findings := make([]Finding, 0, len(plans))
	for _, p := range plans {
		s := w.services[p.Name]
		if s == nil {
			s = &service{quietSince: ended} // it went during the scan, and the report is about when that began
		}
		if failure != nil {
			s.quietSince = ended
			s.client = netip.Addr{}
		}
		s.noteUse(sc, p, ended)
		findings = append(findings, Finding{
			Service:   report.Service{Quiet: age(s.quietSince), Used: s.client.IsValid(), Client: s.client, CannotHold: p.Sleep.Watch.CannotHold},
			Name:      p.String(),
			IdleAfter: p.Sleep.Watch.IdleAfter,
			Hosted:    p.Sleep.Watch.Hosted,
			Settling:  report.ServiceVersionOf(p.Sleep.Watch.SettlingVersion),
			Forced:    p.Sleep.Watch.Report == watched.ReportAtOnce,
		})
	}
	return r, findings
}
