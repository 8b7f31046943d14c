package plan

import (
	"cmp"
	"slices"
	"sort"
)

// An order is the endpoints of all of a Service's slices, by IP. Of two with one IP, that of the earlier slice comes first.
type order struct {
	slices   []*Slice
	listings []listing
	// spare is the memory of the listings before these.
	spare []listing
}

type listing struct {
	*endpoint
	// slice is an index among the Service's.
	slice int
}

// listings returns the entry's endpoints in order. With several slices that is kept, since merging them all again
// would be much of what a change in a large pool costs.
func (e *entry) listings() []listing {
	if len(e.slices) < 2 {
		e.order = nil
		if len(e.slices) == 0 {
			return nil
		}
		return listingsOf(e.slices[0].Slice, 0)
	}
	if e.order == nil {
		e.order = &order{}
	}
	e.order.update(e.slices)
	return e.order.listings
}

func (o *order) update(all []namedSlice) {
	const gone = -1
	before := make(map[*Slice]int, len(o.slices))
	newIndex := make([]int, len(o.slices))
	for i, s := range o.slices {
		before[s] = i
		newIndex[i] = gone
	}
	var added [][]listing
	o.slices = make([]*Slice, len(all))
	lastKept := gone
	for i, s := range all {
		o.slices[i] = s.Slice
		// One value may be given under two names. It then counts as new where it is out of turn.
		if was, known := before[s.Slice]; known && was > lastKept {
			newIndex[was] = i
			lastKept = was
		} else {
			added = append(added, listingsOf(s.Slice, i))
		}
	}
	kept := o.listings[:0]
	for _, l := range o.listings {
		if newIndex[l.slice] != gone {
			kept = append(kept, listing{l.endpoint, newIndex[l.slice]})
		}
	}
	o.listings = merge(o.spare[:0], kept, mergeAll(added))
	o.spare = kept
	clear(o.spare[:cap(o.spare)]) // it would keep slices that have gone
}

func listingsOf(s *Slice, index int) []listing {
	all := make([]listing, len(s.endpoints))
	for i := range all {
		all[i] = listing{&s.endpoints[i], index}
	}
	return all
}

func mergeAll(lists [][]listing) []listing {
	switch len(lists) {
	case 0:
		return nil
	case 1:
		return lists[0]
	}
	half := len(lists) / 2
	return merge(nil, mergeAll(lists[:half]), mergeAll(lists[half:]))
}

// merge appends two lists to into, in order. It is fastest if the second is the shorter one.
func merge(into, a, b []listing) []listing {
	into = slices.Grow(into, len(a)+len(b))
	for _, next := range b {
		before := sort.Search(len(a), func(i int) bool { return cmp.Or(a[i].ip.Compare(next.ip), a[i].slice-next.slice) > 0 })
		into = append(append(into, a[:before]...), next)
		a = a[before:]
	}
	return append(into, a...)
}
