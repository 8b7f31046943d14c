package nftables

import (
	"maps"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// A table is what is installed in one family. It counts the users of shared objects. A Service's
// own elements are not kept: the layout makes them again from its old rules.
type table struct {
	*layout
	sets, chains map[string]int
	elements     map[sharedElement]int
	// dynamic has the names of the sets that packets fill.
	dynamic map[string]bool
	// census is by the name of a set, and has allRules too.
	census map[string]census
	// scratch is the last tally. Making each anew would be half of a change's garbage.
	scratch *tally
}

func newTable(l *layout) *table {
	return &table{
		layout: l, sets: map[string]int{}, chains: map[string]int{}, elements: map[sharedElement]int{},
		dynamic: map[string]bool{}, census: map[string]census{},
	}
}

// count adds delta to a key's users, and reports whether it had some before and has some now.
func count[K comparable](users map[K]int, key K, delta int) (before, now bool) {
	n := users[key]
	users[key] = n + delta
	if n+delta == 0 {
		delete(users, key)
	}
	return n > 0, n+delta > 0
}

// An inventory is a sink that lists each object once, in order of first use.
type inventory struct {
	table     *table
	sets      []*set
	chains    []*chain
	onElement func(element)
}

// fill counts the users of everything that the Services and PodSets need, in a table that was empty.
func (t *table) fill(wanted []fragments, onElement func(element)) *inventory {
	all := &inventory{table: t, onElement: onElement}
	t.base(all)
	for _, one := range wanted {
		t.layOut(all, one)
	}
	return all
}

func (v *inventory) set(s *set) {
	if before, _ := count(v.table.sets, s.name, 1); !before {
		v.sets = append(v.sets, s)
		v.table.dynamic[s.name] = s.isFilledByPackets()
	}
}

func (v *inventory) chain(c *chain) {
	if before, _ := count(v.table.chains, c.name, 1); !before {
		v.chains = append(v.chains, c)
		v.table.countIn(allRules, len(c.rules))
	}
}

func (v *inventory) element(e element) {
	if key, isShared := e.shared(); isShared {
		if before, _ := count(v.table.elements, key, 1); before {
			return
		}
	}
	v.table.countIn(e.set.name, 1)
	v.onElement(e)
}

// elementsOnly is a sink that discards all else.
type elementsOnly func(element)

func (elementsOnly) set(*set)            {}
func (elementsOnly) chain(*chain)        {}
func (f elementsOnly) element(e element) { f(e) }

// A tally is a sink that adds up how the use of each object changes.
type tally struct {
	sign     int
	sets     map[string]use[*set]
	chains   map[string]use[*chain]
	elements map[element]int
	order    []element
	result   edit
}

// emptied returns a tally with nothing in it, in y's memory unless y is nil or has grown large.
func (y *tally) emptied() *tally {
	if y == nil || len(y.order) > 512 {
		return &tally{sets: map[string]use[*set]{}, chains: map[string]use[*chain]{}, elements: map[element]int{}}
	}
	clear(y.sets)
	clear(y.chains)
	clear(y.elements)
	y.order = y.order[:0]
	y.result = edit{newElements: y.result.newElements[:0], oldElements: y.result.oldElements[:0]}
	return y
}

type use[T any] struct {
	object T
	delta  int
}

func (y *tally) set(s *set)     { y.sets[s.name] = use[*set]{s, y.sets[s.name].delta + y.sign} }
func (y *tally) chain(c *chain) { y.chains[c.name] = use[*chain]{c, y.chains[c.name].delta + y.sign} }

func (y *tally) element(e element) {
	if !e.set.hasLabels() {
		e.label = "" // it is not in the kernel, so it makes no difference
	}
	n, seen := y.elements[e]
	y.elements[e] = n + y.sign
	if !seen {
		y.order = append(y.order, e)
	}
}

// An edit is the difference between two states of a table.
type edit struct {
	newSets, oldSets         []*set
	newChains, oldChains     []*chain
	newElements, oldElements []element
}

// apply counts the swaps in, and returns what they alter in the kernel, which is valid until
// the next call.
func (t *table) apply(swaps []step.Swap, made memo) *edit {
	t.scratch = t.scratch.emptied()
	y := t.scratch
	for _, s := range swaps {
		y.sign = -1
		t.fragment(y, s.Old, s.New, made)
		y.sign = 1
		t.fragment(y, s.New, s.Old, made)
	}
	e := &y.result
	e.newSets, e.oldSets = settle(t.sets, y.sets)
	e.newChains, e.oldChains = settle(t.chains, y.chains)
	for _, el := range y.order {
		delta := y.elements[el]
		before := delta < 0
		now := delta > 0
		if key, isShared := el.shared(); isShared {
			before, now = count(t.elements, key, delta)
		}
		if before && !now {
			e.oldElements = append(e.oldElements, el)
			t.countIn(el.set.name, -1)
		} else if now && !before {
			e.newElements = append(e.newElements, el)
			t.countIn(el.set.name, 1)
		}
	}
	for _, s := range e.newSets {
		t.dynamic[s.name] = s.isFilledByPackets()
	}
	for _, s := range e.oldSets {
		delete(t.dynamic, s.name)
		delete(t.podSets, s.name)
		delete(t.census, s.name)
	}
	if len(e.newChains)+len(e.oldChains) > 0 {
		t.countIn(allRules, countRules(e.newChains)-countRules(e.oldChains))
	}
	return e
}

func countRules(chains []*chain) (n int) {
	for _, c := range chains {
		n += len(c.rules)
	}
	return n
}

func settle[T any](users map[string]int, uses map[string]use[T]) (come, gone []T) {
	for _, name := range slices.Sorted(maps.Keys(uses)) {
		if before, now := count(users, name, uses[name].delta); now && !before {
			come = append(come, uses[name].object)
		} else if before && !now {
			gone = append(gone, uses[name].object)
		}
	}
	return come, gone
}

// create encodes new sets and chains. It goes before any elements: the kernel walks a map's
// elements for each rule that names it.
func (t *batch) create(f *family, sets []*set, chains []*chain) {
	for _, s := range sets {
		t.addSet(f, s)
	}
	for _, c := range chains {
		t.addChain(f, c)
	}
	for _, c := range chains {
		t.addRules(f, c)
	}
}

// destroy encodes the removal of chains and sets, which only each other may still refer to.
func (t *batch) destroy(f *family, sets, chains []string) {
	for _, name := range chains {
		t.flushChain(f, name)
	}
	for _, name := range sets {
		t.deleteSet(f, name)
	}
	for _, name := range chains {
		t.deleteChain(f, name)
	}
}

func setNames(sets []*set) (names []string) {
	for _, s := range sets {
		names = append(names, s.name)
	}
	return names
}

func chainNames(chains []*chain) (names []string) {
	for _, c := range chains {
		names = append(names, c.name)
	}
	return names
}
