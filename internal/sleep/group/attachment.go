package group

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// An Attachment is an object that matters only to the Services that it names, which are in its own namespace.
type Attachment interface {
	metav1.Object
	// Services may return a name more than once.
	Services() []string
}

// Services implements Attachment.
func (s *Slice) Services() []string { return []string{s.Service} }

// Services implements Attachment.
func (b *TargetGroupBinding) Services() []string { return []string{b.Service} }

// Services implements Attachment.
func (i *Ingress) Services() (names []string) {
	for _, backend := range i.backends {
		names = append(names, backend.Name)
	}
	return names
}
