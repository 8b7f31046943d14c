package proxier

import (
	"net/netip"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// An inbox collects what other goroutines have for the sync loop. The channel notify has one slot: a burst
// signals it once, and nothing is lost, because the news is stored before the signal.
type inbox struct {
	notify chan struct{}

	mu   sync.Mutex
	news news
}

type news struct {
	// objects is nil if none have come.
	objects *plan.Update
	// settings is nil unless they have changed.
	settings *plan.Settings
	// passes are in the order in which they came.
	passes []pass
	// waiters says for some Services whether they have any.
	waiters map[rules.Name]bool
	// drift is why the rules must be written anew, if they must.
	drift string
	// since is when the oldest of the news came.
	since time.Time
}

type pass struct {
	service rules.Name
	ip      netip.Addr
	passed  []rules.Address
}

func (b *inbox) post(write func(*news)) {
	b.mu.Lock()
	write(&b.news)
	if b.news.since.IsZero() {
		b.news.since = time.Now()
	}
	b.mu.Unlock()
	select {
	case b.notify <- struct{}{}:
	default:
	}
}

func (b *inbox) putObjects(u plan.Update) {
	b.post(func(n *news) {
		if n.objects == nil {
			n.objects = &plan.Update{}
		}
		n.objects.Merge(u)
	})
}

func (b *inbox) putDrift(reason string) { b.post(func(n *news) { n.drift = reason }) }

func (b *inbox) take() news {
	b.mu.Lock()
	defer b.mu.Unlock()
	n := b.news
	b.news = news{}
	return n
}

func (b *inbox) waitingSince() time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.news.since
}
