package naming

// The rules and the agent agree on these numbers, and so do an agent and the one that follows it.
const (
	// WaitingZone is the conntrack zone that has an entry for each connection whose handshake the agent has finished.
	// Only the agent's own packets are tracked in it.
	WaitingZone = 0x7761
	// QueuedLabel is the conntrack label of a packet that has been to the handshake queue, and is not to go there again.
	QueuedLabel = 118
	// JoiningLabel is that of the entry of a SYN which the agent has sent to a pod for a waiting client.
	JoiningLabel = 119
)

// Labels returns a set of conntrack labels, as a little-endian kernel stores it.
func Labels(labels ...int) []byte {
	set := make([]byte, 16)
	for _, label := range labels {
		set[label/8] |= 1 << (label % 8)
	}
	return set
}

// HasLabel reports whether such a set has a label.
func HasLabel(set []byte, label int) bool {
	return label/8 < len(set) && set[label/8]&(1<<(label%8)) != 0
}
