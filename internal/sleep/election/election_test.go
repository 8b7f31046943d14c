package election

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
)

var leaseResource = coordinationv1.Resource("leases")

// A store keeps one Lease as an API server does, which takes a PUT for one that does not exist.
type store struct {
	mu     sync.Mutex
	lease  *coordinationv1.Lease
	writes int
}

// A connection is one controller's way to the store. Its writes fail while refusal is set.
type connection struct {
	coordinationclient.LeaseInterface
	*store
	refusal atomic.Pointer[apierrors.StatusError]
}

func (c *connection) Leases(string) coordinationclient.LeaseInterface { return c }

func (c *connection) Get(context.Context, string, metav1.GetOptions) (*coordinationv1.Lease, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lease == nil {
		return nil, apierrors.NewNotFound(leaseResource, leaseName)
	}
	return c.lease.DeepCopy(), nil
}

func (c *connection) Update(_ context.Context, lease *coordinationv1.Lease, _ metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.refusal.Load(); err != nil {
		return nil, err
	}
	if c.lease != nil && c.lease.ResourceVersion != lease.ResourceVersion {
		return nil, apierrors.NewConflict(leaseResource, leaseName, errors.New("it has changed"))
	}
	c.writes++
	c.lease = lease.DeepCopy()
	c.lease.ResourceVersion = strconv.Itoa(c.writes)
	return c.lease.DeepCopy(), nil
}

// A runner is a controller whose work takes five seconds to stop.
type runner struct {
	*Candidate
	connection
	working atomic.Bool
	stop    context.CancelFunc
	ended   chan error
}

const stopTime = 5 * time.Second

func (s *store) run(t *testing.T, name string, refusal *apierrors.StatusError) *runner {
	r := &runner{connection: connection{store: s}, ended: make(chan error, 1)}
	r.refusal.Store(refusal)
	r.Candidate = newCandidate(&r.connection, metav1.NamespaceSystem, name+"_1")
	var ctx context.Context
	ctx, r.stop = context.WithCancel(t.Context())
	go func() {
		defer close(r.ended)
		r.ended <- r.WhileLeading(ctx, func(ctx context.Context) error {
			r.working.Store(true)
			<-ctx.Done()
			time.Sleep(stopTime)
			r.working.Store(false)
			return nil
		})
	}()
	t.Cleanup(func() { <-r.ended })
	synctest.Wait()
	return r
}

// awaitHandover fails if both ever work, or if the second does not begin within a limit.
func awaitHandover(t *testing.T, first, second *runner, limit time.Duration) {
	t.Helper()
	for began := time.Now(); !second.working.Load(); time.Sleep(100 * time.Millisecond) {
		if time.Since(began) > limit {
			t.Fatalf("the second controller does not work after %v", limit)
		}
	}
	if first.working.Load() {
		t.Error("both controllers work")
	}
}

func TestALeaderThatStopsHandsOverOnceItsWorkHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &store{}
		first, second := s.run(t, "first", nil), s.run(t, "second", nil)
		time.Sleep(time.Minute)
		leader, err := FindLeader(t.Context(), &second.connection)
		if err != nil || leader.Name != "first" || second.working.Load() {
			t.Fatalf("the leader is %+v (%v)", leader, err)
		}
		if err := errors.Join(first.Problem(), second.Problem()); err != nil {
			t.Error(err)
		}
		if !first.Leads() || second.Leads() {
			t.Errorf("the first leads: %v, and the second: %v", first.Leads(), second.Leads())
		}
		first.stop()
		awaitHandover(t, first, second, leaseDuration-time.Second)
		if err := <-first.ended; err != nil {
			t.Error(err)
		}
	})
}

func TestALeaderThatCannotRenewEndsWithAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &store{}
		leader := s.run(t, "leader", nil)
		leader.refusal.Store(apierrors.NewServiceUnavailable("etcd is down"))
		if err := <-leader.ended; err == nil || !strings.Contains(err.Error(), "lost the leader's Lease") {
			t.Errorf("it ended with %v", err)
		}
		time.Sleep(leaseDuration)
		if found, err := FindLeader(t.Context(), &leader.connection); found.Name != "" || err != nil || leader.Leads() {
			t.Errorf("the leader is %+v (%v), though the Lease has expired", found, err)
		}
	})
}

func TestACandidateWithoutItsRoleSaysSoUntilItHasIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := (&store{}).run(t, "only", apierrors.NewForbidden(leaseResource, leaseName, errors.New("no role")))
		if err := r.Problem(); err == nil || !strings.Contains(err.Error(), "apply deploy/controller") || r.working.Load() {
			t.Errorf("the problem is %v", err)
		}
		r.refusal.Store(nil)
		time.Sleep(3 * retryPeriod)
		if err := r.Problem(); err != nil || !r.working.Load() {
			t.Errorf("the problem is %v, and working is %v", err, r.working.Load())
		}
	})
}
