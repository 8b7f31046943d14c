package usage

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
)

const (
	// maxObjections bounds those about Services with no pod on the node, which every node may have at once.
	maxObjections = 50
	// maxAlsoUsed is how many of those Services a heartbeat tells of.
	maxAlsoUsed = 16
	// entrySize is the most that a Service takes in a report, apart from its name and its client's address.
	entrySize = len(`"":{"quietMs":999999999999,"used":true,"client":"","cannotHold":true},`)
	// reserve is for all but the map Services.
	reserve = 11_000
)

// A Finding is what a node knows of one Service that is awake or settles, or that sleeps and that the node cannot hold.
type Finding struct {
	report.Service
	// Name is namespace/name.
	Name      string
	IdleAfter time.Duration
	// Hosted is set if the controller counts on this node to see the Service's use.
	Hosted bool
	// Settling is the version at which the node holds the Service for a sleep, or 0.
	Settling report.ServiceVersion
	// Forced is set if that sleep takes no heed of use.
	Forced bool
	// Asleep is set if it is reported only so that the controller wakes it.
	Asleep bool
	// Unwritten is set if all that is known is Settling, and the rules that go with it are still being written.
	Unwritten bool
}

func (f *Finding) inUse() bool { return f.Used && f.Quiet.Duration() < f.IdleAfter }

// objects reports whether the node is against a sleep that has begun.
func (f *Finding) objects() bool { return f.Settling != 0 && !f.Forced && (f.inUse() || f.CannotHold) }

// An urgency orders Services for a report that has no room for all. One that is left out stays awake, so
// those that could sleep come before those that could not, and make room as they do.
type urgency int

const (
	objected urgency = iota
	mayBeIdle
	busy
)

func (f *Finding) urgency() urgency {
	switch {
	case f.objects() || f.Asleep:
		return objected
	case f.Quiet.Duration() >= f.IdleAfter && !f.CannotHold:
		return mayBeIdle
	}
	return busy
}

// An urgentPart is the part of a Finding that cannot wait for a heartbeat.
type urgentPart struct {
	urgency urgency
	// usedLately lets status show a first use at once.
	usedLately, cannotHold bool
}

// A Composer makes one node's reports, which say little and come seldom: the controller hears from every node.
type Composer struct {
	// last and urgentParts are what the controller has been told. last is nil if that is unknown.
	last        *report.Report
	urgentParts map[string]urgentPart

	lastHeartbeat time.Time
	// turn is the place in the findings at which the next AlsoUsed begins.
	turn int
}

// NewComposer returns one whose first report is due.
func NewComposer() *Composer { return &Composer{turn: rand.IntN(1 << 30)} }

// Lost says that the last report may not have arrived.
func (c *Composer) Lost() { c.last = nil }

// Compose adds findings, which must come in a steady order, to a report that has the node's own fields.
// It reports whether the result is worth writing.
func (c *Composer) Compose(r report.Report, findings []Finding, now time.Time) (_ report.Report, due bool) {
	interval := r.Interval.Duration()
	heartbeat := report.HeartbeatIntervals * interval
	urgentParts := map[string]urgentPart{}
	r.Services = map[string]report.Service{}
	listed, confirms, complete := choose(findings)
	r.Confirms = confirms
	for _, f := range listed {
		r.Services[f.Name] = f.Service
		urgentParts[f.Name] = urgentPart{f.urgency(), f.Used && f.Quiet.Duration() < heartbeat, f.CannotHold}
	}

	// Scans come a little early or late.
	beats := now.Sub(c.lastHeartbeat) >= heartbeat-interval/2
	if beats {
		c.lastHeartbeat = now
		r.AlsoUsed = c.alsoUsed(findings, r.Services)
	}
	if !beats && !c.isNews(r, urgentParts, complete) {
		return r, false
	}
	c.last = &r
	c.urgentParts = urgentParts
	return r, true
}

func (c *Composer) isNews(r report.Report, urgentParts map[string]urgentPart, complete bool) bool {
	if c.last == nil || r.Watched < c.last.Watched || !maps.Equal(urgentParts, c.urgentParts) {
		return true
	}
	if r.CannotHold != c.last.CannotHold || r.Obstacle != c.last.Obstacle {
		return true
	}
	for service, client := range r.Callers {
		if c.last.Callers[service] != client {
			return true
		}
	}
	// Confirms also falls when sleeps end, which nobody needs to hear.
	return r.Confirms > c.last.Confirms || r.Confirms < c.last.Confirms && !complete
}

// choose returns the Services to list, and the version up to which the list has every objection. complete
// is set if it has them all.
func choose(findings []Finding) (listed []*Finding, confirms report.ServiceVersion, complete bool) {
	var wanted []*Finding
	for i := range findings {
		f := &findings[i]
		confirms = max(confirms, f.Settling)
		if f.Hosted || f.objects() || f.CannotHold {
			wanted = append(wanted, f)
		}
	}
	slices.SortStableFunc(wanted, func(a, b *Finding) int {
		return cmp.Or(cmp.Compare(a.urgency(), b.urgency()), cmp.Compare(a.Settling, b.Settling))
	})
	size := reserve
	objections := 0
	complete = true
	for _, f := range findings {
		if f.Unwritten {
			confirms = min(confirms, f.Settling-1)
			complete = false
		}
	}
	for _, f := range wanted {
		if !f.Hosted {
			objections++
		}
		room := f.Hosted || objections <= maxObjections
		if room {
			size += entrySize + len(f.Name) + len(f.Client.String())
		}
		if room && size <= report.MaxSize {
			listed = append(listed, f)
		} else if f.objects() {
			confirms = min(confirms, f.Settling-1)
			complete = false
		}
	}
	return listed, confirms, complete
}

func (c *Composer) alsoUsed(findings []Finding, listed map[string]report.Service) map[string]report.Service {
	used := map[string]report.Service{}
	for range findings {
		if len(used) == maxAlsoUsed {
			break
		}
		c.turn = (c.turn + 1) % len(findings)
		f := &findings[c.turn]
		if !f.inUse() {
			continue
		}
		if _, told := listed[f.Name]; !told {
			used[f.Name] = f.Service
		}
	}
	return used
}
