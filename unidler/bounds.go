package unidler

// A resource is something of which the node has only so much.
type resource int

const (
	// places are what PerNode bounds.
	places resource = iota
	descriptors
	// memory is the kernel's, in bytes, for what clients have sent.
	memory
	resources
)

// An amount is how much of each resource is taken.
type amount [resources]int

func (a amount) plus(b amount) amount {
	for r := range resources {
		a[r] += b[r]
	}
	return a
}

func (a amount) negated() amount {
	for r := range resources {
		a[r] = -a[r]
	}
	return a
}

var (
	// A socket takes as much while it is held as it will when it is relayed, so that all which are admitted can be
	// served at once, and leave others the room that they had.
	socketCost  = amount{places: 1, descriptors: 2}
	attemptCost = amount{places: 1}
)

// packetCost allows for the kernel's buffer around a packet, and around each of its fragments.
func packetCost(length int) amount { return amount{places: 1, memory: 1024 + length*3/2} }

// take adds to what a Service, its namespace and the node have taken.
func (u *Unidler) take(s *service, more amount) {
	s.taken = s.taken.plus(more)
	u.taken = u.taken.plus(more)
	namespace := s.name.Namespace
	u.takenBy[namespace] = u.takenBy[namespace].plus(more)
	if u.takenBy[namespace] == (amount{}) {
		delete(u.takenBy, namespace)
	}
}

func (u *Unidler) hasRoom(s *service, more amount) bool {
	c := u.config
	if s.waiting.Len()+more[places] > c.PerService || c.BytesPerService > 0 && s.taken[memory]+more[memory] > c.BytesPerService {
		return false
	}
	limits := amount{places: c.PerNode, descriptors: c.Descriptors, memory: c.BytesPerNode}
	for r, limit := range limits {
		if more[r] > 0 && limit > 0 && u.taken[r]+more[r] > share(limit, u.takenBy[s.name.Namespace][r], s.taken[r]) {
			return false
		}
	}
	return true
}

// share returns how full the node may be after a Service has taken more. The last tenth is kept for Services
// that have little, and the last half of that for namespaces that have, so that floods cannot starve the rest.
func share(limit, takenByNamespace, takenByService int) int {
	little := limit / 1000
	switch {
	case takenByNamespace <= little:
		return limit
	case takenByService <= little:
		return limit - limit/20
	}
	return limit - limit/10
}
