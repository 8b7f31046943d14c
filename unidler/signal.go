package unidler

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/rules"
)

// NeedPods is the reason of the Event that asks for a wake. It is OpenShift's.
const NeedPods = "NeedPods"

const (
	firstRepeat, longestRepeat = 2 * time.Second, 16 * time.Second
	firstRetry                 = 100 * time.Millisecond
	// signalTimeout keeps a write that hangs from holding up its retry.
	signalTimeout = 5 * time.Second
	// minAttempts is how often a first write is tried though nothing waits any more.
	minAttempts = 5
)

// A Demand is one node's call for a Service's pods.
type Demand struct {
	Service rules.Name
	UID     types.UID
	// Episode is the same for repeats of one call, which Count numbers from 1.
	Episode uint64
	Count   int32
	// At is in whole seconds, not before the Service was idled, and later than the last one.
	At time.Time
}

// A signal is the state of a Service's calls for pods.
type signal struct {
	// stop ends the episode that is under way. It is nil if there is none.
	stop context.CancelFunc
	// fresh is set if a connection has come since the last call.
	fresh bool
	last  time.Time
}

func (g *signal) end() {
	if g.stop != nil {
		g.stop()
		g.stop = nil
	}
}

// demand notes a connection, and starts to call for pods if they are lacking.
func (u *Unidler) demand(s *service, address rules.Address) {
	if !s.lacksPods(s.targets[address]) {
		return
	}
	if s.signal.fresh = true; s.signal.stop == nil && u.ctx.Err() == nil {
		klog.InfoS("Holding connections; the Service needs pods", "service", s.plan.Name)
		var ctx context.Context
		ctx, s.signal.stop = context.WithCancel(u.ctx)
		u.tasks.Go(func() { u.call(ctx, s) })
	}
}

// call signals, and repeats it with back-off while anything waits.
func (u *Unidler) call(ctx context.Context, s *service) {
	d := Demand{Episode: rand.Uint64(), Count: 1}
	repeat, retry := firstRepeat, firstRetry
	for attempt := 1; u.prepare(ctx, s, &d, d.Count == 1 && attempt <= minAttempts); attempt++ {
		var pause time.Duration
		if err := u.send(d); err != nil {
			klog.ErrorS(err, "Could not ask for pods; trying again", "service", d.Service)
			pause, retry = retry, min(2*retry, longestRepeat)
		} else {
			pause, repeat, retry = repeat, min(2*repeat, longestRepeat), firstRetry
			d.Count++
		}
		timer := u.Clock.NewTimer(pause)
		select {
		case <-ctx.Done():
			timer.Stop()
		case <-timer.C():
		}
	}
}

// prepare fills in the next call, or ends the episode.
func (u *Unidler) prepare(ctx context.Context, s *service, d *Demand, owed bool) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if ctx.Err() != nil {
		return false
	} else if !owed && !s.signal.fresh && s.waiting.Len() == 0 {
		s.signal.end()
		return false
	}
	// OpenShift's controller ignores an Event that is from before the Service was idled, or is no
	// later than the last one. This node's clock may be behind.
	at := u.Clock.Now().Truncate(time.Second)
	for _, floor := range []time.Time{s.plan.Policy.State.IdledAt.Add(time.Second - 1).Truncate(time.Second), s.signal.last.Add(time.Second)} {
		if at.Before(floor) {
			at = floor
		}
	}
	d.Service, d.UID, d.At = s.plan.Name, s.plan.UID, at
	s.signal.last, s.signal.fresh = at, false
	return true
}

func (u *Unidler) send(d Demand) error {
	if u.Signal == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(u.ctx, signalTimeout)
	defer cancel()
	return u.Signal(ctx, d)
}

// EventSignal returns a Config.Signal that writes one Event for each episode, and updates it for a
// repeat. It writes directly, because client-go's recorders drop repeats.
func EventSignal(client typedcorev1.EventsGetter, node string) func(context.Context, Demand) error {
	return func(ctx context.Context, d Demand) error {
		events := client.Events(d.Service.Namespace)
		name := fmt.Sprintf("%s.%x", d.Service.Name, d.Episode)
		update := func() error {
			patch := fmt.Sprintf(`{"count":%d,"lastTimestamp":%q}`, d.Count, d.At.UTC().Format(time.RFC3339))
			_, err := events.Patch(ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
			return err
		}
		if d.Count > 1 {
			if err := update(); !apierrors.IsNotFound(err) {
				return err
			}
		}
		_, err := events.Create(ctx, &corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Name: name},
			InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: d.Service.Namespace, Name: d.Service.Name, UID: d.UID},
			Type:           corev1.EventTypeNormal, Reason: NeedPods, Message: "Connections are waiting on node " + node,
			Source:         corev1.EventSource{Component: "wakeproxy", Host: node},
			FirstTimestamp: metav1.NewTime(d.At), LastTimestamp: metav1.NewTime(d.At), Count: d.Count,
		}, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) { // the reply to an earlier attempt was lost
			return update()
		}
		return err
	}
}
