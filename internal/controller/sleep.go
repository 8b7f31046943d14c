package controller

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

// forcedWait is how long the nodes get to confirm that they hold a Service which is put to sleep by
// hand. It then sleeps regardless.
const forcedWait = 10 * time.Second

type step = func(context.Context, *service) error

// planSleeps returns the next step of each Service that is to go to sleep.
func (p *pass) planSleeps(why map[*service]error) map[*service]step {
	steps := map[*service]step{}
	// unconfirmed has the reason why each Service cannot be scaled down yet.
	unconfirmed := map[*service]error{}
	for _, s := range p.services {
		reason, awake := why[s]
		if !awake {
			continue
		}
		state := s.policy.State
		if _, refused := errors.AsType[refusal](reason); refused && (s.policy.IdleAfter > 0 || len(s.policy.Errors) > 0) {
			p.warn(s, "SleepRefused", reason)
		}
		unconfirmed[s] = errors.New("it is not settled")
		switch unfit := p.unfit(s); {
		case state.Phase == annotation.Requested:
			p.planForced(s, steps)
		case state.Forced() && unfit != nil:
			steps[s] = func(ctx context.Context, s *service) error { return p.callOff(ctx, s, unfit) }
		case state.Forced():
			if wait := p.memory(s).since.Add(forcedWait).Sub(p.now); wait > 0 && !p.fleet.holds(s) {
				p.lookAgain(wait)
			} else if !slices.ContainsFunc(p.siblings(s), func(o *service) bool { return !o.policy.State.Idled() && !o.headless }) {
				steps[s] = p.scaleDown
			} else {
				p.planForced(s, steps) // its siblings are not held yet
			}
		case !state.Idled() && state.Phase != "":
			steps[s] = func(ctx context.Context, s *service) error { return p.setPhase(ctx, s, "") } // the rest was stripped
		case !state.Idled() && reason == nil && steps[s] == nil:
			steps[s] = p.writeState(annotation.Settling)
		case state.Phase == annotation.Settling && reason != nil && p.memory(s).wake == nil:
			p.startWake(s, fmt.Sprint("its sleep was called off: ", reason))
			p.lookAgain(0)
		case state.Phase == annotation.Settling && reason == nil && p.fleet.holds(s):
			unconfirmed[s] = nil
		}
	}
	p.spread(unconfirmed)
	for s, reason := range unconfirmed {
		if reason == nil {
			steps[s] = p.scaleDown
		}
	}
	return steps
}

// planForced takes up a request by hand. Services that share a workload go with it.
func (p *pass) planForced(s *service, steps map[*service]step) {
	group := append(slices.DeleteFunc(p.siblings(s), func(o *service) bool { return o.headless }), s)
	for _, member := range group {
		if err := p.unfit(member); err != nil {
			steps[s] = func(ctx context.Context, s *service) error {
				return p.callOff(ctx, s, fmt.Errorf("Service %s: %w", member.key.Name, err))
			}
			return
		}
	}
	for _, member := range group {
		if state := member.policy.State; !state.Idled() || state.Phase == annotation.Requested || state.Phase == annotation.Settling {
			steps[member] = p.writeState(annotation.Forced)
		}
	}
}

// callOff ends a sleep that cannot be finished. Whatever it has scaled down is woken.
func (p *pass) callOff(ctx context.Context, s *service, cause error) error {
	p.event(s, corev1.EventTypeWarning, "SleepRefused", "%v", cause)
	if s.policy.State.Idled() {
		return p.setPhase(ctx, s, annotation.Waking)
	}
	return p.setPhase(ctx, s, "")
}

// record reads the targets' present counts. For one at zero, a count recorded earlier stands.
func (p *pass) record(ctx context.Context, s *service) (text string, err error) {
	var targets []annotation.Target
	for _, r := range s.targets {
		live, err := p.scaler.get(ctx, s.Namespace, r)
		if err == nil {
			err = p.tooMany(r, live.replicas)
		}
		if err != nil {
			return "", fmt.Errorf("it could not be woken again: %w", err)
		}
		if live.replicas == 0 && slices.ContainsFunc(p.users[r], func(o *service) bool { return slices.Contains(p.recordedRefs(o), r) }) {
			live.replicas = p.recordedBy(r)
		}
		if live.replicas > 0 {
			targets = append(targets, annotation.Target{Kind: r.kind.Kind, Group: r.kind.Group, Name: r.name, Replicas: live.replicas})
		}
	}
	if len(targets) == 0 {
		return "", nil
	}
	encoded, err := json.Marshal(targets)
	return string(encoded), err
}

// writeState is the first step of a sleep. From here on every node holds new connections.
func (p *pass) writeState(phase annotation.Phase) step {
	return func(ctx context.Context, s *service) error {
		targets, err := p.record(ctx, s)
		if err != nil || targets == "" && phase == annotation.Settling {
			return err
		}
		// Reports name a sleep by this time, so an old one must not pass for the next's.
		m := p.memory(s)
		if m.wrote = m.wrote.Add(time.Second); m.wrote.Before(p.now) {
			m.wrote = p.now.Truncate(time.Second)
		}
		return p.annotate(ctx, s, annotations{
			annotation.IdledAt: m.wrote.UTC().Format(time.RFC3339), annotation.UnidleTargets: targets, annotation.PhaseKey: string(phase),
		})
	}
}

// scaleDown is the second step. Wherever it is cut short, the next pass takes it again.
func (p *pass) scaleDown(ctx context.Context, s *service) error {
	// Scaling has no precondition on the Service, so a stale one must be caught here.
	live, err := p.api.CoreV1().Services(s.Namespace).Get(ctx, s.Name, metav1.GetOptions{})
	if err != nil || live.ResourceVersion != s.ResourceVersion {
		return err
	}
	targets, err := p.record(ctx, s)
	if err != nil {
		return err
	}
	if targets != s.Annotations[annotation.UnidleTargets] { // an autoscaler has been at work
		if err := p.annotate(ctx, s, annotations{annotation.UnidleTargets: targets}); err != nil {
			return err
		}
	}
	var names []string
	for _, r := range s.targets {
		if err := p.scaler.lower(ctx, s.Namespace, r, p.workloads[r]); err != nil {
			return err
		}
		names = append(names, r.String())
	}
	cause := fmt.Sprintf("it was unused for %v", s.policy.IdleAfter)
	if s.policy.State.Phase == annotation.Forced {
		cause = "it was asked to sleep"
	}
	if w := p.memory(s).wake; w != nil {
		w.began = time.Now() // doomedWait counts from here
	}
	if err := p.setPhase(ctx, s, ""); err != nil {
		return err
	}
	p.event(s, corev1.EventTypeNormal, "Asleep", "Scaled %s to zero, because %s", strings.Join(names, " and "), cause)
	for _, r := range s.targets {
		for _, other := range p.users[r] {
			if other.headless {
				p.warn(s, "HeadlessSibling", fmt.Errorf("clients of the headless Service %s will not wake %s", other.key.Name, r))
			}
		}
	}
	return nil
}
