package controller

import (
	"sync"

	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// These bound the requests that run at a time, in a namespace and in all. Those for a client are not counted.
const maxRequestsInNamespace, maxRequests = 32, 64

// A job is an action, and what sends it.
type job struct {
	request.Action
	run func()
}

// A dispatcher starts the requests for a client at once, and the others by priority as there is room. Until a
// request has started, its group's next decision can take it back.
type dispatcher struct {
	// spawn runs a function in a goroutine of its own.
	spawn func(func())

	mu         sync.Mutex
	running    int
	namespaces map[string]*backlog
}

// A backlog is that of one namespace. It is dropped once it has no job, waiting or running.
type backlog struct {
	running int
	// lines has the names of the groups, in the order in which they came. A group keeps its place through its decisions.
	lines [request.Priorities][]string
	jobs  [request.Priorities]map[string][]job
}

func (d *dispatcher) submit(namespace, group string, jobs []job) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, j := range jobs {
		if j.Priority == request.ForClient {
			d.spawn(j.run)
			continue
		}
		b := d.namespaces[namespace]
		if b == nil {
			b = &backlog{}
			for p := range b.jobs {
				b.jobs[p] = map[string][]job{}
			}
			d.namespaces[namespace] = b
		}
		if _, inLine := b.jobs[j.Priority][group]; !inLine {
			b.lines[j.Priority] = append(b.lines[j.Priority], group)
		}
		b.jobs[j.Priority][group] = append(b.jobs[j.Priority][group], j)
	}
	if len(jobs) > 0 {
		d.startJobs()
	}
}

// withdraw returns a result for each of a group's actions that has not started, and now never will.
func (d *dispatcher) withdraw(namespace, group string) (results []request.Result) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if b := d.namespaces[namespace]; b != nil {
		for _, byGroup := range b.jobs {
			for _, j := range byGroup[group] {
				results = append(results, request.Result{Action: j.Action, Err: request.ErrWithdrawn})
				byGroup[group] = nil
			}
		}
	}
	return results
}

// startJobs needs the lock. A map's order changes, so namespaces take turns.
func (d *dispatcher) startJobs() {
	for p := range request.Priorities {
		for namespace, b := range d.namespaces {
			if d.running == maxRequests {
				return
			}
			for len(b.lines[p]) > 0 && b.running < maxRequestsInNamespace && d.running < maxRequests {
				first := b.lines[p][0]
				if jobs := b.jobs[p][first]; len(jobs) > 0 {
					b.jobs[p][first] = jobs[1:]
					d.start(b, jobs[0])
				} else {
					b.lines[p] = b.lines[p][1:]
					delete(b.jobs[p], first)
				}
			}
			if p == request.Routine && b.running == 0 && d.running < maxRequests {
				delete(d.namespaces, namespace)
			}
		}
	}
}

func (d *dispatcher) start(b *backlog, j job) {
	d.running++
	b.running++
	d.spawn(func() {
		j.run()
		d.mu.Lock()
		defer d.mu.Unlock()
		d.running--
		b.running--
		d.startJobs()
	})
}
