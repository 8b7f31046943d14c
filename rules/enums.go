package rules

// A Kind says where a frontend's address comes from.
type Kind uint8

// The kinds of frontend.
const (
	ClusterIP Kind = iota
	NodePort
	ExternalIP
	LoadBalancerIP
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "NodePort", "ExternalIP", "LoadBalancerIP"}[k]
}

// MarshalText implements encoding.TextMarshaler.
func (k Kind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// A Route is what becomes of a new connection. One that names a pool names one that is not empty.
type Route uint8

// The routes.
const (
	Refuse Route = iota
	Drop
	ToCluster
	ToLocal
)

func (r Route) String() string { return [...]string{"refuse", "drop", "cluster", "local"}[r] }

// MarshalText implements encoding.TextMarshaler.
func (r Route) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// Masquerade says whose connections get the node's address as their source.
type Masquerade uint8

// The kinds of masquerading. UnlessPod needs a Detector that exists.
const (
	Never Masquerade = iota
	Always
	UnlessPod
)

func (m Masquerade) String() string { return [...]string{"never", "always", "unlessPod"}[m] }

// MarshalText implements encoding.TextMarshaler.
func (m Masquerade) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// A Hold is a way to keep a new connection waiting.
type Hold uint8

// The ways to hold.
const (
	NoHold Hold = iota
	// Relay sends the connection to the unidler's port.
	Relay
	// Packet keeps its first packet in the queue. Once accepted, the packet follows its route.
	Packet
)

func (h Hold) String() string { return [...]string{"none", "relay", "packet"}[h] }

// MarshalText implements encoding.TextMarshaler.
func (h Hold) MarshalText() ([]byte, error) { return []byte(h.String()), nil }
