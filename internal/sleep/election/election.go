// Package election makes one controller the leader, by a Lease, and says why a controller cannot
// lead. It must not know what the leader does.
package election

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/process"
)

const (
	leaseName     = "wakeproxy-controller"
	leaseDuration = 15 * time.Second
	renewDeadline = 10 * time.Second
	retryPeriod   = 2 * time.Second
)

// A Candidate is one controller's part in the election.
type Candidate struct{ lock *lock }

// NewCandidate uses the Lease in this pod's namespace, or outside a pod the one in kube-system.
func NewCandidate(config *rest.Config) (*Candidate, error) {
	namespace := metav1.NamespaceSystem
	if text, err := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace"); err == nil {
		namespace = strings.TrimSpace(string(text))
	}
	// One request that hangs must not cost the leadership.
	config = rest.CopyConfig(config)
	config.Timeout = renewDeadline / 2
	client, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	hostname, _ := os.Hostname() // it only helps a reader
	return newCandidate(client, namespace, strings.Join([]string{hostname, string(uuid.NewUUID()), process.ThisBuild().Version}, "_")), nil
}

func newCandidate(client coordinationclient.LeasesGetter, namespace, identity string) *Candidate {
	return &Candidate{newLock(&resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: namespace, Name: leaseName},
		Client:     createByName{client},
		LockConfig: resourcelock.ResourceLockConfig{Identity: identity},
	})}
}

// Problem returns nil while this controller leads, or sees another do so.
func (c *Candidate) Problem() error { return c.lock.problem() }

// Leads reports false once another controller may have taken over. After a stall that is at once, while client-go
// would go on trying to renew the Lease.
func (c *Candidate) Leads() bool { return c.lock.isHeld() }

// WhileLeading waits for the Lease and then works. It gives the Lease up only once the work has stopped.
func (c *Candidate) WhileLeading(ctx context.Context, work func(context.Context) error) error {
	elected := make(chan context.Context, 1)
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock:            c.lock,
		LeaseDuration:   leaseDuration,
		RenewDeadline:   renewDeadline,
		RetryPeriod:     retryPeriod,
		ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(term context.Context) { elected <- term },
			OnStoppedLeading: func() {},
		},
	})
	if err != nil {
		return err
	}
	campaign, resign := context.WithCancel(context.Background())
	resigned := make(chan struct{})
	go func() {
		defer close(resigned)
		elector.Run(campaign)
	}()
	defer func() {
		resign()
		<-resigned
	}()
	select {
	case <-ctx.Done():
		return nil
	case term := <-elected:
		term, cancel := context.WithCancel(term)
		defer cancel()
		defer context.AfterFunc(ctx, cancel)()
		if err := work(term); err != nil || ctx.Err() != nil {
			return err
		}
		return errors.New("lost the leader's Lease; exiting, to be started again")
	}
}

// A Leader is the controller that is at work. It is zero if there is none.
type Leader struct {
	// Release is "" for a controller that does not say.
	Name, Release string
}

// FindLeader goes by the Lease in kube-system.
func FindLeader(ctx context.Context, client coordinationclient.LeasesGetter) (Leader, error) {
	lease, err := client.Leases(metav1.NamespaceSystem).Get(ctx, leaseName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return Leader{}, nil
	}
	if err != nil {
		return Leader{}, fmt.Errorf("finding the controller: %w", err)
	}
	holder := ptr.Deref(lease.Spec.HolderIdentity, "")
	if holder == "" || lease.Spec.RenewTime == nil || time.Since(lease.Spec.RenewTime.Time) > leaseDuration {
		return Leader{}, nil
	}
	host, rest, _ := strings.Cut(holder, "_")
	_, release, _ := strings.Cut(rest, "_")
	return Leader{host, release}, nil
}
