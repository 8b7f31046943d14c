package election

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// createByName creates a Lease with PUT. RBAC can limit that to one name, which it cannot do for POST,
// and the right to create any Lease in kube-system would be a right to block other components.
type createByName struct {
	coordinationclient.LeasesGetter
}

func (c createByName) Leases(namespace string) coordinationclient.LeaseInterface {
	return leases{c.LeasesGetter.Leases(namespace)}
}

type leases struct {
	coordinationclient.LeaseInterface
}

// Create cannot overwrite a Lease that exists: the API server would want its version.
func (l leases) Create(ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return l.Update(ctx, lease, metav1.UpdateOptions{})
}

// A lock notes how the elector's requests go, which client-go only logs.
type lock struct {
	resourcelock.Interface

	mu      sync.Mutex
	failure error
	// seen is the record that was last read. A different one shows that a leader is alive.
	seen []byte
	// renewedAt is when the last write that made this controller the holder was sent.
	renewedAt time.Time
}

func newLock(inner resourcelock.Interface) *lock {
	return &lock{Interface: inner, failure: errors.New("no controller has been seen to renew it yet")}
}

func (l *lock) problem() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.failure != nil {
		return fmt.Errorf("this controller does not hold the Lease %s: %w", l.Describe(), l.failure)
	}
	return nil
}

func (l *lock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case apierrors.IsNotFound(err): // creating it comes next, and will tell
	case err != nil:
		l.failure = err
	case l.seen != nil && !bytes.Equal(l.seen, raw) && record.HolderIdentity != "" && record.HolderIdentity != l.Identity():
		l.failure = nil
	}
	l.seen = raw
	return record, raw, err
}

func (l *lock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.write(ctx, record, l.Interface.Create)
}

func (l *lock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.write(ctx, record, l.Interface.Update)
}

func (l *lock) isHeld() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.renewedAt) < leaseDuration
}

func (l *lock) write(ctx context.Context, record resourcelock.LeaderElectionRecord, send func(context.Context, resourcelock.LeaderElectionRecord) error) error {
	began := time.Now()
	err := send(ctx, record)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil && record.HolderIdentity == l.Identity() {
		l.renewedAt = began
	}
	lostRace := apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsInvalid(err)
	switch {
	case apierrors.IsForbidden(err):
		l.failure = fmt.Errorf("%w; apply deploy/controller for the role that it needs", err)
	case !lostRace:
		l.failure = err
	}
	return err
}
