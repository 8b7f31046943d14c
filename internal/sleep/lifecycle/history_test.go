package lifecycle

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/node/usage"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
)

var (
	histories = flag.Int("histories", 30, "how many random histories to run; each has its number as its seed")
	logLines  = flag.Int("lines", 50, "how many of its last lines a history that fails prints")
)

// The delays are shorter than those that docs/reliability.md lists under what is not promised.
const (
	tick         = 250 * time.Millisecond
	longestLag   = time.Second
	longestWrite = 1500 * time.Millisecond
	hangTime     = 10 * time.Second
	idleAfter    = 10 * time.Second
	holdTimeout  = 20 * time.Second
	// longestState is how long settling or waking may last under one controller, failures and all.
	longestState = 2 * time.Minute
)

var (
	serviceNames  = []string{"admin", "db", "shop", "web"}
	workloadNames = []string{"db", "rollout", "web", "worker"}
)

// A history is a namespace with pods, nodes, clients, people and a controller, each with its own delays.
type history struct {
	*api
	t      *testing.T
	random *rand.Rand
	now    time.Time
	log    []string
	// faults is set while requests fail and things are edited, and clients while new connections come.
	faults, clients bool
	// restored is a workload that a tool scales up again whenever it sleeps, or "".
	restored string
	// needs has the workloads that a client of each Service relies on, the one that answers it first.
	needs map[string][]string
	// jobSince is when a unit's Job began, or zero. kedaSaw is the count of the ScaledObject that KEDA has acted on.
	jobSince time.Time
	kedaSaw  int32

	pods        map[string]*pods
	nodes       []*simulatedNode
	connections []*connection
	// events has the time of each Service's last call for pods.
	events     map[string]time.Time
	controller *simulatedController
	person     *person

	// asked has the Services that the present controller has had a call for, and has not woken.
	asked map[string]bool
	// lastServed is when each Service last had an open connection to a pod.
	lastServed map[string]time.Time
	// sleptWith has the count of each workload that the controller scaled down.
	sleptWith  map[string]int32
	states     map[string]State
	stateSince map[string]time.Time
	seen       map[string]int
}

type pods struct {
	// changeAt is when the endpoints will follow the count.
	changeAt time.Time
	broken   bool
}

type connection struct {
	node                  *simulatedNode
	service               string
	since, lastCall, ends time.Time
	served                bool
}

// A simulatedNode holds, releases and reports by a view that is behind.
type simulatedNode struct {
	name                string
	stored              map[string]annotation.State
	ready               map[string]bool
	trustAt, quietSince map[string]time.Time
	used                map[string]bool
	nextView            time.Time
	// versions has each Service's, as of the view.
	versions map[string]string
	composer *usage.Composer
	report   *reports.Report
}

type request struct {
	action Action
	due    time.Time
	// refused is known when it is sent.
	refused error
	// forced is set for the scaling of a sleep by hand, which takes no heed of use.
	forced bool
}

type simulatedController struct {
	memory Memory
	// cache has each kind as of a time of its own.
	cache      Objects
	aggregator *reports.Aggregator
	index      *Index
	nextUpdate [3]time.Time
	versions   [3]int
	calls      map[string]time.Time
	listed     []Call
	requests   []request
	results    []Result
	again      time.Time
	changed    bool
}

// A person is one who runs wakeproxy wake.
type person struct {
	service string
	memory  Memory
	results []Result
	until   time.Time
}

func newHistory(t *testing.T, seed int, seen map[string]int) *history {
	h := &history{
		api: newAPI(), t: t, random: rand.New(rand.NewPCG(uint64(seed), 0)), now: start, seen: seen,
		pods: map[string]*pods{}, events: map[string]time.Time{}, asked: map[string]bool{}, lastServed: map[string]time.Time{},
		sleptWith: map[string]int32{}, states: map[string]State{}, stateSince: map[string]time.Time{},
		needs: map[string][]string{"admin": {"web"}, "db": {"db"}, "shop": {"rollout"}, "web": {"web", "worker", "db"}},
	}
	for i, name := range workloadNames {
		h.scale(name, int32(2+i))
		h.ready[name] = true
		h.pods[name] = &pods{}
		h.placed[name] = fmt.Sprint("node", 1+i%2)
	}
	for _, name := range serviceNames {
		h.addService(name, h.needs[name][0], fmt.Sprint("idle-after=", idleAfter), fmt.Sprint("hold-timeout=", holdTimeout))
	}
	h.annotate("web", "targets=deployment/web,deployment/worker", "depends-on=db")
	h.annotate("shop", "targets=rollout/rollout")
	if seed%2 == 1 { // it follows web
		h.annotate("admin", "idle-after=", "hold-timeout=")
	}
	if seed%4 >= 2 {
		h.becomeUnit()
	}
	for _, name := range []string{"node1", "node2"} {
		n := &simulatedNode{
			name: name, stored: map[string]annotation.State{}, ready: map[string]bool{}, used: map[string]bool{},
			trustAt: map[string]time.Time{}, quietSince: map[string]time.Time{}, versions: map[string]string{}, composer: usage.NewComposer(),
		}
		for _, service := range serviceNames {
			n.quietSince[service] = start
		}
		h.nodes = append(h.nodes, n)
	}
	return h
}

// becomeUnit leaves all to the Namespace's annotations, and adds two CronJobs and KEDA.
func (h *history) becomeUnit() {
	h.annotateNamespace(fmt.Sprint("idle-after=", idleAfter), fmt.Sprint("hold-timeout=", holdTimeout), "together=true")
	h.add(cronJobs, "cron", 1)
	h.add(cronJobs, "retired", 0)
	h.addScaler(Scaler{Target: Ref{deployments, "worker"}})
	h.kedaSaw = 1
	h.annotate("web", "targets=", "depends-on=")
	for _, name := range serviceNames {
		h.annotate(name, "idle-after=", "hold-timeout=")
		h.needs[name] = slices.Concat(h.needs[name][:1], workloadNames, []string{"cron", "keda"})
	}
}

// runUnit starts and ends a Job, and stands in for KEDA.
func (h *history) runUnit() {
	if !h.defaults.Together() {
		return
	}
	switch {
	case h.jobSince.IsZero() && h.faults && h.every(2*time.Minute):
		h.note("a Job starts")
		h.jobSince = h.now
		h.add(jobs, "job", 1)
	case !h.jobSince.IsZero() && h.every(15*time.Second):
		h.note("the Job ends")
		h.jobSince = time.Time{}
		h.scale("job", 0)
	}
	if count := h.workloads["keda"].Replicas; count != h.kedaSaw && h.every(time.Second) {
		h.kedaSaw = count
		if oneIf(h.workloads["worker"].Replicas > 0) != count {
			h.note("KEDA scales worker to %d", count)
			h.scale("worker", count)
			delete(h.sleptWith, "worker")
		}
	}
}

func (h *history) note(format string, args ...any) {
	h.log = append(h.log, fmt.Sprintf("%8v ", h.now.Sub(start))+fmt.Sprintf(format, args...))
}

func (h *history) fail(format string, args ...any) {
	h.note(format, args...)
	h.t.Fatal("\n" + strings.Join(h.log[max(0, len(h.log)-*logLines):], "\n"))
}

func (h *history) within(longest time.Duration) time.Time {
	return h.now.Add(time.Duration(h.random.Int64N(int64(longest))))
}

// every reports true once in a period, on average.
func (h *history) every(period time.Duration) bool { return h.random.Int64N(int64(period/tick)) == 0 }

func pick[T any](h *history, from []T) T { return from[h.random.IntN(len(from))] }

func (h *history) run(d time.Duration) {
	for end := h.now.Add(d); h.now.Before(end); h.now = h.now.Add(tick) {
		if h.faults {
			h.meddle()
		}
		if h.clients && h.every(12*time.Second) {
			h.connect(pick(h, serviceNames))
		}
		h.restore()
		h.runUnit()
		h.runPods()
		h.runNodes()
		h.runPerson()
		h.runController()
		h.checkStatesEnd()
	}
}

func (h *history) restore() {
	if h.restored != "" && h.workloads[h.restored].Replicas == 0 && h.every(2*time.Second) {
		h.note("a tool restores %s", h.restored)
		h.scale(h.restored, 2)
		delete(h.sleptWith, h.restored)
	}
}

func (h *history) meddle() {
	if !h.every(10 * time.Second) {
		return
	}
	workload := pick(h, workloadNames)
	service := pick(h, serviceNames)
	switch h.random.IntN(10) {
	case 0:
		h.note("%s is broken: %v", workload, !h.pods[workload].broken)
		h.pods[workload].broken = !h.pods[workload].broken
	case 1:
		h.note("%s is denied: %v", workload, !h.denied[workload])
		h.denied[workload] = !h.denied[workload]
	case 2, 3:
		// As an autoscaler does, or at zero and more rarely, a tool that restores the count.
		if h.workloads[workload].Replicas > 0 || h.random.IntN(4) == 0 {
			h.note("something else scales %s", workload)
			h.scale(workload, 2+h.random.Int32N(8))
			delete(h.sleptWith, workload)
		}
	case 4:
		h.note("the policy of db's volumes changes")
		h.editWorkload("db", func(w *Workload) { w.DeletesVolumes = !w.DeletesVolumes })
	case 5:
		h.note("the NetworkPolicies change")
		h.nextVersion()
		h.policies = make([]*networkingv1.NetworkPolicy, 1-len(h.policies))
		for i := range h.policies {
			h.policies[i] = &networkingv1.NetworkPolicy{}
		}
	case 6:
		h.note("%s is edited", service)
		h.annotate(service, "placeholder="+pick(h, []string{"true", "false"}), "awake-until=")
	case 7, 8:
		for _, a := range Decide(Input{Objects: h.objects(), Limits: limits, Now: h.now, Command: RequestSleep, Names: []string{service}}).Actions {
			h.note("a person: %s", brief(a.Request))
			h.do(a)
		}
	case 9:
		h.person = &person{service: service, until: h.within(holdTimeout)}
	}
}

func (h *history) runPods() {
	for _, name := range workloadNames {
		p := h.pods[name]
		wanted := h.workloads[name].Replicas > 0 && (h.ready[name] || !p.broken)
		switch {
		case h.ready[name] == wanted:
			p.changeAt = time.Time{}
		case p.changeAt.IsZero():
			p.changeAt = h.within(longestLag)
			if wanted {
				p.changeAt = h.within(5 * time.Second)
			}
		case !h.now.Before(p.changeAt):
			h.ready[name] = wanted
			h.editWorkload(name, func(*Workload) {}) // its status changes
		}
	}
}

func (h *history) connect(service string) *connection {
	c := &connection{node: pick(h, h.nodes), service: service, since: h.now}
	h.connections = append(h.connections, c)
	h.note("a client connects to %s", service)
	return c
}

func (h *history) runNodes() {
	for _, n := range h.nodes {
		if !h.now.Before(n.nextView) {
			n.nextView = h.within(longestLag)
			h.updateView(n)
		}
	}
	h.connections = slices.DeleteFunc(h.connections, func(c *connection) bool { return !h.runConnection(c) })
	for _, n := range h.nodes {
		if h.now.Sub(start)%time.Second == 0 {
			h.report(n)
		}
	}
}

func (h *history) updateView(n *simulatedNode) {
	for _, name := range serviceNames {
		was, is := n.stored[name], h.stored(name)
		if was.Idled() && !is.Idled() {
			n.quietSince[name] = h.now
			n.used[name] = false
		}
		if !is.IdledAt.Equal(was.IdledAt) || is.Forced() != was.Forced() || !h.isReady(name) {
			delete(n.trustAt, name)
		}
		n.stored[name] = is
		n.versions[name] = h.services[name].ResourceVersion
		n.ready[name] = h.isReady(name)
	}
}

// runConnection reports whether it goes on. One that is held is no use, as when it is held as a packet.
// Only the client's node sees a use, which is the hardest case: it need not be the one that reports regularly.
func (h *history) runConnection(c *connection) bool {
	n := c.node
	if c.served {
		if h.workloads[h.needs[c.service][0]].Replicas == 0 {
			return false
		}
		h.lastServed[c.service] = h.now
		n.quietSince[c.service] = h.now
		n.used[c.service] = true
		return h.now.Before(c.ends)
	}
	stored := n.stored[c.service]
	if (stored.Own || !n.ready[c.service]) && h.now.Sub(c.lastCall) >= 2*time.Second {
		c.lastCall = h.now
		h.events[c.service] = later(h.now, stored.IdledAt)
		if h.controller != nil && h.controller.calls[c.service].IsZero() {
			h.controller.calls[c.service] = h.within(longestLag)
		}
	}
	if stored.Own && n.ready[c.service] && n.trustAt[c.service].IsZero() {
		n.trustAt[c.service] = h.now.Add(5 * time.Second)
		if stored.Forced() {
			n.trustAt[c.service] = h.now.Add(holdTimeout / 2)
		}
	}
	if n.ready[c.service] && (!stored.Own || !h.now.Before(n.trustAt[c.service])) {
		h.note("a client of %s is served", c.service)
		c.served = true
		c.ends = h.within(8 * time.Second)
		return h.runConnection(c)
	}
	return h.now.Sub(c.since) < holdTimeout
}

func (h *history) report(n *simulatedNode) {
	var findings []usage.Finding
	for _, name := range serviceNames {
		stored := n.stored[name]
		f := usage.Finding{Name: namespace + "/" + name, IdleAfter: idleAfter, Hosted: n.ready[name] && h.nodeOf(name) == n.name, Forced: stored.Forced()}
		f.Service = report.Service{Quiet: report.MillisOf(h.now.Sub(n.quietSince[name])), Used: n.used[name]}
		if stored.AwaitsNodes() {
			f.Settling = report.ServiceVersionOf(n.versions[name])
		}
		if !stored.Asleep() {
			findings = append(findings, f)
		}
	}
	r, due := n.composer.Compose(report.Report{Interval: 1000, Watched: report.MillisOf(h.now.Sub(start))}, findings, h.now)
	if !due {
		return
	}
	n.report = received(r.Encode(), longAgo, h.now)
	if h.controller != nil {
		h.controller.aggregator.SetReport(n.name, n.report, h.now)
		h.controller.changed = true
	}
}

func (h *history) runPerson() {
	p := h.person
	if p == nil || h.now.After(p.until) {
		return
	}
	d := Decide(Input{Objects: h.objects(), Limits: limits, Now: h.now, Memory: p.memory, Results: p.results, Command: Wake, Names: []string{p.service}})
	p.memory = d.Memory
	p.results = nil
	for _, a := range d.Actions {
		count, err := h.land("a person", a.Request, false)
		p.results = append(p.results, Result{Action: a, Err: err, Count: count})
	}
}

func (h *history) runController() {
	c := h.controller
	if c == nil {
		if !h.faults || h.every(4*time.Second) {
			h.startController()
		}
		return
	}
	killed := h.faults && (h.every(time.Minute) || len(c.requests) > 0 && h.every(8*time.Second))
	c.requests = slices.DeleteFunc(c.requests, func(r request) bool {
		if h.now.Before(r.due) && !killed {
			return false
		}
		c.results = append(c.results, h.answer(r))
		return true
	})
	if killed {
		h.note("the controller is killed")
		h.seen["killed"]++
		h.controller = nil
		return
	}
	h.updateCache(c)
	calls := c.listed
	c.listed = nil
	for _, name := range serviceNames {
		if due, found := c.calls[name]; found && !h.now.Before(due) {
			delete(c.calls, name)
			calls = append(calls, Call{Service: name})
			h.asked[name] = true
		}
	}
	if c.changed || len(calls) > 0 || len(c.results) > 0 || !h.now.Before(c.again) {
		h.decide(c, calls)
	}
}

func (h *history) startController() {
	h.note("a controller starts")
	h.controller = &simulatedController{cache: h.objects(), calls: map[string]time.Time{}, aggregator: reports.NewAggregator(), index: NewIndex(limits)}
	for _, n := range h.nodes {
		h.controller.aggregator.SetNode(n.name, node(n.name, longAgo), h.now)
		h.controller.aggregator.SetReport(n.name, n.report, h.now)
	}
	for _, name := range serviceNames {
		h.controller.listed = append(h.controller.listed, Call{Service: name, Listed: true, At: h.events[name]})
		h.stateSince[name] = h.now
	}
	clear(h.asked)
}

func (h *history) updateCache(c *simulatedController) {
	for kind, update := range []func(Objects){
		func(o Objects) { c.cache.Services = o.Services },
		func(o Objects) {
			c.cache.Slices = o.Slices
			c.cache.Unit = o.Unit
		},
		func(o Objects) {
			c.cache.Workloads = o.Workloads
			c.cache.Policies = o.Policies
		},
	} {
		if h.now.Before(c.nextUpdate[kind]) {
			continue
		}
		c.nextUpdate[kind] = h.within(longestLag)
		if c.versions[kind] != h.version {
			c.versions[kind] = h.version
			c.changed = true
			update(h.objects())
		}
	}
}

func (h *history) decide(c *simulatedController, calls []Call) {
	in := Input{Objects: c.cache, Limits: limits, Fleet: h.viewOf(c.aggregator, h.now), Now: h.now, Calls: calls, Memory: c.memory, Results: c.results}
	d := Decide(in)
	if len(d.Actions) > 0 && !reflect.DeepEqual(d, Decide(in)) {
		h.fail("the same input gave another decision")
	}
	if len(d.Actions) > 0 {
		h.checkGroupsAgree(c.index, in, d)
	}
	c.memory = d.Memory
	c.again = d.Again
	c.results = nil
	c.changed = false
	for _, e := range d.Events {
		h.note("%s of %s: %s", e.Reason, e.Service, e.Message)
		h.seen[string(e.Reason)]++
	}
	for _, a := range d.Actions {
		about, _ := a.Request.subject()
		for _, r := range c.requests {
			if other, _ := r.action.Request.subject(); other == about || other.member == about.member && !about.member.IsService() {
				h.fail("two requests at once: %v and %v", a.Request, r.action.Request)
			}
		}
		r := request{action: a, due: h.within(longestWrite), refused: h.guard(a.Request)}
		if scale, ok := a.Request.(Scale); ok && scale.Service != "" {
			r.forced = h.stored(scale.Service).Forced()
		}
		if h.faults && h.random.IntN(30) == 0 {
			r.due = h.now.Add(hangTime)
			r.refused = errors.New("timed out")
		}
		c.requests = append(c.requests, r)
	}
}

// checkGroupsAgree decides for each group alone, as the controller does.
func (h *history) checkGroupsAgree(index *Index, all Input, want Decision) {
	members := []Ref{UnitRef}
	index.SetNamespace(&Namespace{Defaults: all.Defaults})
	for _, w := range all.Workloads {
		index.SetWorkload(w.Ref(), w)
		members = append(members, w.Ref())
	}
	for _, s := range all.Services {
		index.SetService(ServiceRef(s.Name), s)
		members = append(members, ServiceRef(s.Name))
	}
	memory := all.Memory.clone()
	var actions []Action
	for len(members) > 0 {
		in := all
		group, of := index.Group(members[0])
		in.Services = of.Services
		in.Workloads = of.Workloads
		if !slices.Contains(group, UnitRef) {
			in.Unit = nil
		}
		members = slices.DeleteFunc(members, func(r Ref) bool { return slices.Contains(group, r) })
		in.Memory = memory.Take(group)
		in.Results = slices.DeleteFunc(slices.Clone(all.Results), func(r Result) bool { return !slices.Contains(group, r.Action.Member()) })
		actions = append(actions, Decide(in).Actions...)
	}
	for _, a := range want.Actions {
		if len(actions) != len(want.Actions) || !slices.ContainsFunc(actions, func(b Action) bool { return reflect.DeepEqual(a, b) }) {
			h.fail("the groups alone decide %v, and together %v", actions, want.Actions)
		}
	}
}

func (h *history) answer(r request) Result {
	fate := h.random.IntN(20)
	if r.refused != nil {
		return Result{Action: r.action, Err: r.refused}
	}
	if h.faults && fate == 0 {
		return Result{Action: r.action, Err: errors.New("failed")}
	}
	count, err := h.land("the controller", r.action.Request, r.forced)
	if h.faults && fate == 1 {
		h.note("that reply is lost")
		return Result{Action: r.action, Err: errors.New("the reply was lost")}
	}
	return Result{Action: r.action, Err: err, Count: count}
}

// land makes a request, and checks it if it scales.
func (h *history) land(who string, request Request, forced bool) (Count, error) {
	scale, scales := request.(Scale)
	name := scale.Workload.Name
	before := h.workloads[name]
	count, err := h.send(request)
	if words := brief(request); words != "" {
		h.note("%s: %s (%v)", who, words, err)
	}
	if err != nil || !scales {
		return count, err
	}
	if name == "retired" {
		h.fail("a CronJob that its owner had suspended is changed")
	}
	if scale.To.Replicas > 0 {
		if want, slept := h.sleptWith[name]; before.Replicas > 0 || slept && scale.To.Replicas != want {
			h.fail("%s had %d replicas, and slept with %d", name, before.Replicas, want)
		}
		return count, nil
	}
	h.sleptWith[name] = before.Replicas
	if !forced && !h.jobSince.IsZero() && h.now.Sub(h.jobSince) > longestLag+longestWrite+2*tick {
		h.fail("%s is scaled down while a Job runs", name)
	}
	if before.DeletesVolumes {
		h.fail("the volumes of %s are deleted", name)
	}
	for _, service := range serviceNames {
		if forced && h.needs[service][0] == name {
			delete(h.lastServed, service) // it has no clients now, and needs nothing
		}
		if !forced && slices.Contains(h.needs[service], name) && h.now.Sub(h.lastServed[service]) < idleAfter {
			h.fail("%s is scaled down, and %s was in use %v ago", name, service, h.now.Sub(h.lastServed[service]))
		}
	}
	return count, nil
}

func (h *history) checkStatesEnd() {
	for _, name := range serviceNames {
		s := &service{stored: h.stored(name)}
		if s.state() != h.states[name] {
			h.states[name] = s.state()
			h.stateSince[name] = h.now
		}
		passing := s.state() == Settling || s.state() == Waking
		if passing && h.controller != nil && h.now.Sub(h.stateSince[name]) > longestState {
			h.fail("%s has been %s for %v", name, s.state(), longestState)
		}
		// A request to sleep overrules the calls before it.
		if h.workloads[h.needs[name][0]].Replicas > 0 || s.stored.Phase == annotation.Requested {
			delete(h.asked, name)
		}
	}
}

// finish stops the faults, and checks that all comes right: first of itself, and then for a client.
func (h *history) finish() {
	h.note("the faults and the clients stop")
	h.faults = false
	h.restored = ""
	h.clients = false
	h.run(longestState + time.Second) // what is broken or denied still is

	h.note("everything is mended")
	clear(h.denied)
	for _, name := range workloadNames {
		h.pods[name].broken = false
	}
	h.editWorkload("db", func(w *Workload) { w.DeletesVolumes = false })
	if !h.jobSince.IsZero() {
		h.jobSince = time.Time{}
		h.scale("job", 0)
	}
	h.run(holdTimeout)
	if len(h.asked) > 0 {
		h.fail("these were called for, and never woken: %v", h.asked)
	}
	for range 2 {
		for _, name := range serviceNames {
			h.annotate(name, "awake-until=")
		}
		h.run(4 * idleAfter)
	}
	for _, name := range serviceNames {
		if !h.stored(name).Asleep() || h.workloads[h.needs[name][0]].Replicas > 0 {
			h.fail("%s is unused, and does not sleep: %v", name, h.services[name].Annotations)
		}
	}

	for _, name := range serviceNames {
		c := h.connect(name)
		for !c.served && slices.Contains(h.connections, c) {
			h.run(tick)
		}
		if !c.served || slices.ContainsFunc(h.needs[name], func(w string) bool { return h.workloads[w].Replicas == 0 }) {
			h.fail("a client of %s was not served by all that it needs", name)
		}
	}
}

// In any history, nothing in use is scaled down, whatever is called for is woken with the count that it
// had, and settling and waking end.
func TestRandomHistories(t *testing.T) {
	seen := map[string]int{}
	ran := 0
	for seed := range *histories {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			ran++
			h := newHistory(t, seed, seen)
			if seed%5 == 0 { // a controller that is killed as often as it is below would never see a fight
				h.restored = pick(h, workloadNames)
				h.run(90 * time.Second)
			}
			h.faults = true
			h.clients = true
			h.run(5 * time.Minute)
			h.finish()
		})
	}
	t.Log(seen)
	for _, what := range []Reason{FellAsleep, ScaledUp, WokeUp, SleepRefused, WakeFailed, WakeTimedOut, ScaledUpByOthers, "killed"} {
		if ran >= 20 && seen[string(what)] == 0 {
			t.Errorf("no history came to %s", what)
		}
	}
}
