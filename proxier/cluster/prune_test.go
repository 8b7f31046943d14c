package cluster

import (
	"net/netip"
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"sigs.k8s.io/randfill"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

// decodedTwice returns an object as it is decoded whole, and after pruning.
func decodedTwice[A any, PA interface {
	apiObject[A]
	Marshal() ([]byte, error)
}](t *testing.T, object PA, unread pruning) (whole, pruned PA) {
	encoded, err := object.Marshal()
	whole, pruned = new(A), new(A)
	if err == nil {
		err = whole.Unmarshal(encoded)
	}
	if err == nil {
		err = pruned.Unmarshal(unread.apply(encoded))
	}
	if err != nil {
		t.Fatal(err)
	}
	if len(pruned.GetManagedFields()) > 0 || pruned.GetName() != whole.GetName() || pruned.GetResourceVersion() != whole.GetResourceVersion() {
		t.Errorf("pruning has left %+v", pruned)
	}
	return whole, pruned
}

// Every field is filled in, so this fails once the planner reads one that is cut.
func TestPruningCutsNothingThatIsRead(t *testing.T) {
	filler := randfill.NewWithSeed(1).NilChance(0).NumElements(2, 3)
	for range 50 {
		var service corev1.Service
		filler.Fill(&service)
		service.Spec.ClusterIPs = []string{"10.96.0.10"}
		whole, pruned := decodedTwice(t, &service, ofServices)
		if got, want := plan.ServiceOf(pruned), plan.ServiceOf(whole); got == nil || !reflect.DeepEqual(got, want) || pruned.Spec.Selector != nil {
			t.Errorf("got %+v, want %+v", got, want)
		}

		var slice discoveryv1.EndpointSlice
		filler.Fill(&slice)
		slice.AddressType = discoveryv1.AddressTypeIPv4
		slice.Labels[discoveryv1.LabelServiceName] = "web"
		for i, node := range []string{"node1", "node10"} {
			slice.Endpoints[i].Addresses = []string{netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + i)}).String()}
			slice.Endpoints[i].NodeName = &node
			slice.Endpoints[i].TargetRef = &corev1.ObjectReference{Kind: "Pod", Name: "web"}
		}
		pods := localPods{node: "node1"}
		wholeSlice, prunedSlice := decodedTwice(t, &slice, ofSlices(pods.node))
		got, want := pods.convert(prunedSlice), pods.convert(wholeSlice)
		if len(got.LocalPods) != 1 || !reflect.DeepEqual(got, want) || prunedSlice.Endpoints[1].TargetRef != nil {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
