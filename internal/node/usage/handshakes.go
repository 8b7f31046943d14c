package usage

import (
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
)

const (
	// handshakeTime is how long a scan waits for the handshakes that it has caught half way.
	handshakeTime = 100 * time.Millisecond
	// maxHandshakes bounds those. Any more count as use.
	maxHandshakes = 64
)

// A handshake is a flow that is use, unless it turns out to be a TCP check: a SYN, a SYN-ACK and a reset.
type handshake struct {
	doubt
	flow       conntrack.Flow
	toEndpoint bool
}

// resolveHandshakes follows the pass over the table. It calls wait before it looks at any flow again.
func (s *scan) resolveHandshakes(wait func(), isAborted func(conntrack.Flow) bool) {
	s.handshakes = slices.DeleteFunc(s.handshakes, func(h handshake) bool {
		return s.used[h.of].IsValid() && !h.of.Sleep.Watch.Together
	})
	if len(s.handshakes) > 0 {
		wait()
	}
	for _, h := range s.handshakes {
		if !isAborted(h.flow) {
			s.weigh(h.doubt, h.flow, h.toEndpoint)
		}
	}
}

func awaitHandshakes() { time.Sleep(handshakeTime) }

func (w *Watcher) isAborted(f conntrack.Flow) bool {
	now, found, _ := w.flows.Find(f.Client, f.Address) // one that cannot be found counts as use
	return found && now.Aborted
}
