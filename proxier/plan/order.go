package plan

// An order is the endpoints of all of a Service's slices, by IP. Of two with one IP, that of the earlier slice comes first.
type order struct {
	slices   []*Slice
	listings []listing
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

func (o *order) update(slices []namedSlice) {
	const gone = -1
	before := make(map[*Slice]int, len(o.slices))
	newIndex := make([]int, len(o.slices))
	for i, s := range o.slices {
		before[s] = i
		newIndex[i] = gone
	}
	var added [][]listing
	o.slices = make([]*Slice, len(slices))
	lastKept := gone
	for i, s := range slices {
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
	o.listings = merge(kept, mergeAll(added))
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
	return merge(mergeAll(lists[:half]), mergeAll(lists[half:]))
}

func merge(a, b []listing) []listing {
	all := make([]listing, 0, len(a)+len(b))
	for len(a) > 0 && len(b) > 0 {
		if byIP := b[0].ip.Compare(a[0].ip); byIP < 0 || byIP == 0 && b[0].slice < a[0].slice {
			all = append(all, b[0])
			b = b[1:]
		} else {
			all = append(all, a[0])
			a = a[1:]
		}
	}
	all = append(all, a...)
	return append(all, b...)
}
