// Package rate has the limits on what the rules pass to the unidler. All Services share its sockets, so a
// flood that is not stopped in the kernel would crowd the others out. It must not know a back end.
package rate

import "time"

// A Limit is a token bucket, in packets.
type Limit struct{ PerSecond, Burst uint32 }

// iptables takes no rate or burst above 10,000.
var (
	// Queued is for the packets of one port.
	Queued = Limit{2000, 10_000}
	// QueuedInNamespace add up. They leave room beside one port that is flooded.
	QueuedInNamespace = []Limit{{5000, 10_000}, {5000, 10_000}}
)

// RepeatedAnswers is how long the rules drop a pod's SYN-ACKs that conntrack has no entry for, after the pod has answered
// a waiting connection. The entry is missing between two tries, and for a moment during the join. A SYN-ACK that the pod
// repeats just then would reach the client untranslated, and the client would reset the pod's half of the connection.
const RepeatedAnswers = 5 * time.Second
