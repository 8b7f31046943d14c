package workload

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// The API server makes whoever changes a field its manager. A server-side apply by the object's owner, as by Helm,
// then fails with a conflict. So wakeproxy gives up each field right after it has written it.
const (
	// FieldManager is the name under which wakeproxy writes.
	FieldManager = "wakeproxy"
	// FenceManager begins the name under which it applies a count that a workload has already.
	FenceManager = FieldManager + "-fence-"
)

// Leftovers are what wakeproxy has left on someone else's object, and no longer needs.
type Leftovers struct {
	// ManagedFields is set if wakeproxy is the manager of some field.
	ManagedFields bool
	// Marks is set if the object has an annotation of ours that stands for no Setting, and Fence if it has that annotation.
	Marks, Fence bool
}

func isOurEntry(e metav1.ManagedFieldsEntry) bool {
	return e.Manager == FieldManager || strings.HasPrefix(e.Manager, FenceManager)
}

// OthersFields returns an object's managedFields without those that wakeproxy has caused.
func OthersFields(entries []metav1.ManagedFieldsEntry) []metav1.ManagedFieldsEntry {
	return slices.DeleteFunc(slices.Clone(entries), func(e metav1.ManagedFieldsEntry) bool {
		// The API server invents this manager when a fence is applied to a count that has none.
		return isOurEntry(e) || e.Manager == "before-first-apply" && e.Subresource == "scale"
	})
}

// noteMarks is for a kind that has a Switch. An object that has an owner may only have copies of the owner's marks,
// which its operator would put back, as KEDA does on its HPAs.
func (w *Workload) noteMarks(o metav1.Object, hasSetting bool) {
	if !hasSetting && w.Owner != (Ref{}) {
		return
	}
	annotations := o.GetAnnotations()
	w.Leftovers.Marks = !hasSetting && annotations[annotation.Previous]+annotations[annotation.PausedForSleep] != ""
	w.Leftovers.Fence = annotations[annotation.Fence] != ""
}
