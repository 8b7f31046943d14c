package step

import (
	"iter"
	"net/netip"

	"github.com/wakeproxy/wakeproxy/rules"
)

// PodFragments yields the fragments of a PodSet, which may be nil.
func PodFragments(set *rules.PodSet) iter.Seq[Fragment] {
	return func(yield func(Fragment) bool) {
		for _, ip := range podIPs(set) {
			if !yield(Fragment{Kind: Pod, PodSet: set, IP: ip}) {
				return
			}
		}
	}
}

// DiffPodSets returns a swap for each pod that comes or goes.
func DiffPodSets(changes []rules.PodSetChange) (swaps []Swap) {
	for _, c := range changes {
		for _, ip := range missing(podIPs(c.New), podIPs(c.Old)) {
			swaps = append(swaps, Swap{New: Fragment{Kind: Pod, PodSet: c.New, IP: ip}})
		}
		for _, ip := range missing(podIPs(c.Old), podIPs(c.New)) {
			swaps = append(swaps, Swap{Old: Fragment{Kind: Pod, PodSet: c.Old, IP: ip}})
		}
	}
	return swaps
}

func podIPs(set *rules.PodSet) []netip.Addr {
	if set == nil {
		return nil
	}
	return set.IPs
}
