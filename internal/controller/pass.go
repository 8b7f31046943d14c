package controller

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

const (
	// parallelism is how many Services of one namespace are worked on at a time.
	parallelism = 32
	// choresPerPass keeps a wake from waiting behind a thousand Services that are going to sleep.
	choresPerPass = parallelism
)

// A memory is what the controller knows of a Service beyond the API. Losing it only delays a sleep,
// or repeats an Event.
type memory struct {
	uid types.UID
	// wake is nil unless one is under way.
	wake *wake
	// notBefore is the earliest time to sleep, beyond what the nodes report.
	notBefore time.Time
	// idledAt is the state that was last seen, since when, and whether with no replicas.
	idledAt, since time.Time
	wasAtZero      bool
	// wrote is the last idled-at that this controller wrote.
	wrote       time.Time
	lastWarning string
}

// A namespace is the controller's memory of one. Only the pass that is running touches it.
type namespace struct {
	name     string
	memories map[string]*memory
	// scaledDown has the count of each workload that sleeps, in case its Service loses it.
	scaledDown map[ref]int32
	// shown has the Services in the metrics, which were last counted at that time.
	shown   map[string]bool
	counted time.Time
}

// A pass is one look at a namespace, and the steps that follow from it.
type pass struct {
	*Controller
	*view
	*namespace
	fleet fleet
	now   time.Time

	mu     sync.Mutex
	errors []error
	// again is how soon to look again even if nothing changes, or 0.
	again time.Duration
}

func (p *pass) memory(s *service) *memory { return p.memories[s.Name] }

func (p *pass) lookAgain(in time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if in = max(in, time.Millisecond); p.again == 0 || in < p.again {
		p.again = in
	}
}

// each takes a step for several Services at once. A step may change only its own Service.
func (p *pass) each(ctx context.Context, services []*service, step func(context.Context, *service) error) {
	var group errgroup.Group
	group.SetLimit(parallelism)
	for _, s := range services {
		group.Go(func() error {
			if err := step(ctx, s); err != nil {
				p.mu.Lock()
				defer p.mu.Unlock()
				p.errors = append(p.errors, err)
			}
			return nil
		})
	}
	_ = group.Wait()
}

func (p *pass) event(s *service, kind, reason, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	klog.InfoS(reason, "service", s.key, "message", message)
	p.events.Event(s.Service, kind, reason, message)
}

// warn does not repeat itself.
func (p *pass) warn(s *service, reason string, err error) {
	if m := p.memory(s); m.lastWarning != err.Error() {
		m.lastWarning = err.Error()
		p.event(s, corev1.EventTypeWarning, reason, "%v", err)
	}
}

func (p *pass) run(ctx context.Context, demands map[string]demand) error {
	p.remember()
	p.count()
	waking := p.startWakes(ctx, demands)
	p.each(ctx, waking, p.scaleUp)
	p.each(ctx, waking, p.finishWake)
	p.restoreOrphans(ctx)

	why := p.whyAwake(p.fleet, p.now, func(s *service) error {
		if m := p.memory(s); m.wake != nil {
			return errors.New("it is waking")
		} else if p.now.Before(m.notBefore) && !s.asleep() && !p.atZero(s) && p.unfit(s) == nil {
			return errors.New("it was lately in use")
		}
		return nil
	})
	steps := p.planSleeps(why)
	var due []*service
	for _, s := range p.services {
		if steps[s] != nil || !p.tidy(s) {
			due = append(due, s)
		}
	}
	if len(due) > choresPerPass {
		// A different few each time, so that those which keep failing hold up no others.
		shuffle(due)
		due = due[:choresPerPass]
		p.lookAgain(0)
	}
	p.each(ctx, due, func(ctx context.Context, s *service) error {
		step := steps[s]
		if !p.tidy(s) {
			step = p.tidyUp // a sleep must not come before it
		}
		err := step(ctx, s)
		if phase := s.policy.State.Phase; err == nil || outdated(err) {
			return err
		} else if phase != "" && phase != annotation.Waking {
			return p.callOff(ctx, s, err)
		} else if steps[s] != nil {
			p.warn(s, "SleepRefused", err)
		}
		return err
	})
	return errors.Join(p.errors...)
}

// outdated reports whether an error only means that the cache was behind.
func outdated(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }

// remember brings the memories in line with the view.
func (p *pass) remember() {
	for name := range p.memories {
		if s := p.byName[name]; s == nil || s.UID != p.memories[name].uid {
			delete(p.memories, name)
		}
	}
	for _, s := range p.services {
		if p.memory(s) == nil {
			p.memories[s.Name] = &memory{uid: s.UID}
		}
		m := p.memory(s)
		if at := s.policy.State.IdledAt; !at.Equal(m.idledAt) {
			m.idledAt, m.since, m.wasAtZero = at, p.now, false
		}
		if s.policy.IdleAfter == 0 {
			continue
		}
		// A use is remembered though its node goes. A workload that someone starts gets a whole period.
		last := p.fleet.lastUse(s)
		if p.atZero(s) && !s.policy.State.Idled() {
			last = p.now
		}
		if due := last.Add(s.policy.IdleAfter); due.After(m.notBefore) {
			m.notBefore = due
		}
	}
}

// tidy reports whether what the controller keeps beside a Service's state is current.
func (p *pass) tidy(s *service) bool {
	return s.Annotations[annotation.HoldChosen] == p.holdToChoose(s) && s.placeholdersAreCurrent()
}

func (p *pass) tidyUp(ctx context.Context, s *service) error {
	if hold := p.holdToChoose(s); s.Annotations[annotation.HoldChosen] != hold {
		if err := p.annotate(ctx, s, annotations{annotation.HoldChosen: hold}); err != nil {
			return err
		}
	}
	return p.syncPlaceholders(ctx, s)
}

func shuffle(services []*service) {
	rand.Shuffle(len(services), func(i, j int) { services[i], services[j] = services[j], services[i] })
}
