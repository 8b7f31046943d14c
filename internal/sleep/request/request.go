// Package request has the requests to the API server that the lifecycle can ask for, as data, and says when one
// may be sent. It must not know why a request is wanted.
package request

import (
	"errors"
	"fmt"
	"hash/maphash"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// A Request is one of the types below. Each write has a precondition, which is nearly always a resourceVersion.
type Request interface {
	// String says what it does, as in "scaling deployment/web".
	String() string
	identity() identity
}

// An identity is what the Tracker knows of a request.
type identity struct {
	subject subject
	// version is the precondition.
	version string
	// content is the same for two requests that are meant to have the same effect.
	content digest
	// restorative is set for a write that is only needed again if something has undone it.
	restorative bool
}

type digest uint64

var seed = maphash.MakeSeed()

func digestOf(parts ...any) digest { return digest(maphash.String(seed, fmt.Sprint(parts...))) }

// A subject takes one request at a time.
type subject struct {
	workload.Ref
	read bool
}

// Annotate gives a Service some annotations. An empty value removes one.
type Annotate struct {
	Service *corev1.Service
	// Wanted has every annotation that the controller maintains, and Changes those that differ.
	Wanted, Changes map[string]string
}

func (r Annotate) String() string { return "annotating Service " + r.Service.Name }

func (r Annotate) identity() identity {
	sets := false
	for _, value := range r.Changes {
		sets = sets || value != ""
	}
	return identity{subject{Ref: group.ServiceRef(r.Service.Name)}, r.Service.ResourceVersion, digestOf(r.Service.UID, r.Wanted), sets}
}

// ReadScale reads a workload's count from the API server, past any cache.
type ReadScale struct{ Workload workload.Ref }

func (r ReadScale) String() string     { return "reading the scale of " + r.Workload.String() }
func (r ReadScale) identity() identity { return identity{subject: subject{r.Workload, true}} }

// Scale sets the count of a workload.
type Scale struct {
	Workload workload.Ref
	To       workload.Count
	// Sleep is the IdledAt of the sleep that it carries out or undoes.
	Sleep time.Time
	// Record is set for a scaling to zero. It names the record that must show that sleep just before.
	Record string
	// Fence is set if the workload has that count already. The write then only changes its resourceVersion, so
	// that a request to scale it down which is still on its way, from whichever controller, must fail.
	Fence bool
	// WhileAtZero has it go by the count alone, and not by the resourceVersion, where the kind allows that.
	WhileAtZero bool
	// KeepsAPod is set if it has an autoscaler keep a pod for a group that is awake already.
	KeepsAPod bool
}

func (r Scale) String() string { return "scaling " + r.Workload.String() }

func (r Scale) identity() identity {
	return identity{subject{Ref: r.Workload}, r.To.Version, digestOf(r.To.Replicas, r.Sleep.Unix()), r.KeepsAPod}
}

// Tidy removes a workload's Leftovers. With Undo it also gives its Settings their old values back.
type Tidy struct {
	Workload *workload.Workload
	Undo     bool
}

func (r Tidy) String() string { return "tidying " + r.Workload.Ref().String() }

func (r Tidy) identity() identity {
	return identity{subject: subject{Ref: r.Workload.Ref()}, version: r.Workload.ResourceVersion, content: digestOf(r.Undo, r.Workload.Leftovers)}
}

// ReadPodOwners finds the owners of the pods among a Service's endpoints.
type ReadPodOwners struct {
	Service  string
	Selector labels.Set
	// PodsDigest is the Service's, as of when this was asked for.
	PodsDigest uint64
}

func (r ReadPodOwners) String() string {
	return "finding the owners of the pods of Service " + r.Service
}

func (r ReadPodOwners) identity() identity {
	return identity{subject: subject{workload.Ref{Kind: schema.GroupKind{Kind: "Pod"}, Name: r.Service}, true}}
}

// ReadPods asks the pods that a Service selects why they are not ready.
type ReadPods struct {
	Service  string
	Selector labels.Set
}

func (r ReadPods) String() string { return "listing the pods of Service " + r.Service }
func (r ReadPods) identity() identity {
	return identity{subject: subject{group.ServiceRef(r.Service), true}}
}

// Inspect lists the pods of a group that is about to sleep and, with CPU, asks the metrics API what they use.
type Inspect struct {
	Selector labels.Set
	CPU      bool
}

func (r Inspect) String() string { return "inspecting the pods" }
func (r Inspect) identity() identity {
	return identity{subject: subject{workload.Ref{Kind: schema.GroupKind{Kind: "Pod"}}, true}}
}

// FindPod looks for the pod that had an address at a time, in the group's namespace or in all.
type FindPod struct {
	IP         netip.Addr
	At         time.Time
	Everywhere bool
}

func (r FindPod) String() string { return "finding the pod of the client " + r.IP.String() }
func (r FindPod) identity() identity {
	return identity{subject: subject{workload.Ref{Kind: schema.GroupKind{Kind: "Client"}}, true}}
}

// WriteSlice creates a slice or, if it has a resourceVersion, replaces it.
type WriteSlice struct{ Slice *discoveryv1.EndpointSlice }

func (r WriteSlice) String() string { return "writing the slice " + r.Slice.Name }

func (r WriteSlice) identity() identity {
	content := *r.Slice
	content.ResourceVersion = ""
	encoded, _ := content.Marshal() // it has nothing that can fail
	return identity{sliceSubject(r.Slice), r.Slice.ResourceVersion, digestOf(string(encoded)), true}
}

// DeleteSlice deletes a slice, unless it has gone.
type DeleteSlice struct{ Slice *discoveryv1.EndpointSlice }

func (r DeleteSlice) String() string { return "deleting the slice " + r.Slice.Name }

func (r DeleteSlice) identity() identity {
	return identity{subject: sliceSubject(r.Slice), version: r.Slice.ResourceVersion}
}

func sliceSubject(slice *discoveryv1.EndpointSlice) subject {
	return subject{Ref: workload.Ref{Kind: schema.GroupKind{Kind: "EndpointSlice"}, Name: slice.Name}}
}

// WriteRecord creates a record or, if it has a resourceVersion, replaces it.
type WriteRecord struct{ Record *record.SleepGroup }

func (r WriteRecord) String() string { return "writing the SleepGroup " + r.Record.Name }

func (r WriteRecord) identity() identity {
	spec := r.Record.Spec
	content := digestOf(spec.Phase, spec.IdledAt.Unix(), spec.Stopping)
	return identity{subject{Ref: group.RecordRef(r.Record.Name)}, r.Record.ResourceVersion, content, r.Record.ResourceVersion == ""}
}

// DeleteRecord deletes a record, unless it has gone.
type DeleteRecord struct{ Record *record.SleepGroup }

func (r DeleteRecord) String() string { return "deleting the SleepGroup " + r.Record.Name }

func (r DeleteRecord) identity() identity {
	return identity{subject: subject{Ref: group.RecordRef(r.Record.Name)}, version: r.Record.ResourceVersion}
}

// IsForRecord reports whether a request writes or deletes one.
func IsForRecord(r Request) bool { return r.identity().subject.Kind == record.Kind.GroupKind() }

// ForSlices returns the requests that lead from some slices of ours to the wanted ones.
func ForSlices(present, wanted []*discoveryv1.EndpointSlice) (requests []Request) {
	named := func(among []*discoveryv1.EndpointSlice, name string) int {
		return slices.IndexFunc(among, func(slice *discoveryv1.EndpointSlice) bool { return slice.Name == name })
	}
	for _, have := range present {
		if named(wanted, have.Name) < 0 {
			requests = append(requests, DeleteSlice{have})
		}
	}
	for _, want := range wanted {
		if i := named(present, want.Name); i < 0 {
			requests = append(requests, WriteSlice{want})
		} else if !sameSlice(present[i], want) {
			want.ResourceVersion = present[i].ResourceVersion
			requests = append(requests, WriteSlice{want})
		}
	}
	return requests
}

func sameSlice(have, want *discoveryv1.EndpointSlice) bool {
	same := equality.Semantic.DeepEqual
	_, hidden := have.Labels[corev1.IsHeadlessService]
	_, toHide := want.Labels[corev1.IsHeadlessService]
	return hidden == toHide && same(have.Ports, want.Ports) && same(have.Endpoints, want.Endpoints) && same(have.OwnerReferences, want.OwnerReferences)
}

// A Priority says which request goes first.
type Priority int

// The priorities, from the most urgent.
const (
	// ForClient is for what a held connection, or a person, is waiting for.
	ForClient Priority = iota
	// ForWake is for any other wake, such as that of a window.
	ForWake
	// ForSleep is for a sleep that has begun. In a crowd, all would otherwise run out of time together.
	ForSleep
	Routine
	// Priorities is how many there are.
	Priorities
)

// An Action is a request with its priority.
type Action struct {
	Request
	Priority Priority
}

// A Result is how an action went. After an error, a write may or may not have been made.
type Result struct {
	Action
	Err error
	// Count is the workload's after a ReadScale or a Scale. After a WriteRecord it has the record's resourceVersion.
	Count workload.Count
	// Pods is the answer to a ReadPods, and Inspection to an Inspect. That has its own errors.
	Pods       workload.Pods
	Inspection group.Inspection
	// PodOwners is the answer to a ReadPodOwners.
	PodOwners []workload.Ref
	// Pod is the answer to a FindPod, as namespace/name, or "".
	Pod string
}

// ErrWithdrawn is the result of an action that was still waiting for its turn when its group was decided again.
var ErrWithdrawn = errors.New("it was not sent")

// Outdated reports whether the action only failed because the objects had changed.
func (r Result) Outdated() bool {
	switch r.Request.(type) {
	case Annotate, Tidy:
		if apierrors.IsNotFound(r.Err) {
			return true
		}
	}
	return apierrors.IsConflict(r.Err) || apierrors.IsAlreadyExists(r.Err)
}

// Failed reports whether the action has met a real error.
func (r Result) Failed() bool {
	return r.Err != nil && !r.Outdated() && !errors.Is(r.Err, ErrWithdrawn)
}
