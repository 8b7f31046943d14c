package nftables

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Replace implements rules.Backend. It writes only what the kernel lacks, and so nothing after a restart
// during which nothing has changed.
func (b *Backend) Replace(_ context.Context, set *rules.Set) error {
	return b.session(func() error {
		err := b.replace(set, false)
		if conflicts(err) { // a set that was being resized has been read short, perhaps
			time.Sleep(auditPause)
			err = b.replace(set, false)
		}
		if conflicts(err) || errors.Is(err, errMisfit) {
			klog.ErrorS(err, "The table has objects that do not fit ours; making it anew, which forgets affinity")
			err = b.replace(set, true)
		}
		return err
	})
}

func conflicts(err error) bool {
	return errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EBUSY)
}

// replace keeps the tables, unless anew is set. Deleting and recreating them loses packets that arrive during the
// commit, and all affinity.
func (b *Backend) replace(wanted *rules.Set, anew bool) error {
	all := scheme.All(wanted)
	b.tables = nil
	b.affinities = map[affinityID]affinity{}
	b.splitter.Forget()
	b.counts.Replace(wanted)
	if err := b.removeUnwanted(wanted); err != nil || wanted.Empty() {
		return err
	}
	for _, s := range wanted.Services {
		b.trackAffinity(rules.Change{New: s})
	}
	out := newSeries(b.commitTables)
	out.unbroken = anew
	var surveys []*survey
	kept := map[mapID]*set{}
	var moved []affinity
	differ := false
	for _, stack := range wanted.Node.Stacks {
		t := newTable(newLayout(wanted.Node, stack, b.queue == xtablesQueue))
		b.tables = append(b.tables, t)
		var found contents
		var err error
		if anew {
			out.deleteTable(t.family)
		} else {
			found, err = b.list(t.family)
		}
		if err != nil {
			return err
		}
		s, err := b.survey(t, all, found)
		if err != nil {
			return err
		}
		surveys = append(surveys, s)
		out.chains += len(s.chains)
		for _, affinityMap := range s.kept {
			kept[mapID{s.family, affinityMap.name}] = affinityMap
		}
		moved = append(moved, b.movedAffinities(s)...)
		differ = differ || s.elementsDiffer()
	}
	carryOver := func() error {
		if len(moved) == 0 {
			return nil
		}
		if err := out.flush(); err != nil {
			return err
		}
		return b.carryOver(moved)
	}
	if err := rewrite(out, surveys, all, carryOver); err != nil {
		return err
	}
	if differ { // a reading that skipped some elements may have skipped stale ones too
		b.askForAudit()
	}
	return b.purge(kept, func(affinityID) bool { return true })
}

// rewrite brings the tables from what was found to what is wanted. It can be interrupted after any transaction.
//
// What packets cannot reach yet comes first, in pieces of any shape. That is all of a new table but its hooks, so its
// Services begin together. Then each Service's elements change in one transaction. If rules that packets meet have to
// change too, as with other settings, then those and all such elements share one, since either could be wrong without the other.
//
// carryOver copies sticky clients from the maps of an earlier layout: before the new maps serve, and again for those that came meanwhile.
func rewrite(out *series, surveys []*survey, all []fragments, carryOver func() error) error {
	for _, s := range surveys {
		s.prepare(out)
		s.fillNewSets(out, all)
	}
	out.cut()
	if err := carryOver(); err != nil {
		return err
	}

	together := slices.ContainsFunc(surveys, (*survey).altersLiveRules)
	out.unbroken = out.unbroken || together
	for _, one := range all {
		for _, s := range surveys {
			s.mend(out, one)
		}
		out.mayCut()
	}
	for _, s := range surveys {
		s.deleteStale(out)
	}
	// A packet can pass one hook before a commit and the next after it. It must not be refused for having missed the first.
	for _, s := range surveys {
		s.alterChains(out, func(c *chain) bool { return !c.refusesUntranslated() })
		out.destroy(s.family, nil, s.obsoleteChains(true))
	}
	out.cut()
	for _, s := range surveys {
		s.alterChains(out, (*chain).refusesUntranslated)
	}
	if err := out.flush(); err != nil {
		return err
	}
	// A table that someone has made dormant may be days old, so it is woken only now.
	for _, s := range surveys {
		if s.found.state.Exists && !s.found.state.Awake {
			out.addTable(s.family)
		}
	}
	if err := out.flush(); err != nil {
		return err
	}
	if err := carryOver(); err != nil {
		return err
	}
	if together {
		time.Sleep(netfilter.PacketTime)
	}

	out.unbroken = false
	for _, s := range surveys {
		s.deleteObsolete(out)
	}
	return out.flush()
}

// prepare makes chains before any elements: the kernel walks a map's elements for each chain that names it.
func (s *survey) prepare(out *series) {
	if !s.found.state.Exists {
		out.addTable(s.family)
	}
	for _, set := range s.newSets {
		out.addSet(s.family, set)
		out.search(2, len(s.sets))
		out.mayCut()
	}
	for _, c := range s.emptyChains {
		if _, exists := s.found.chains[c.name]; !exists {
			out.addChain(s.family, c)
			out.mayCut()
		}
	}
	for _, c := range s.emptyChains {
		out.addRules(s.family, c)
		out.search(len(c.rules), len(s.sets))
		out.mayCut()
	}
}

// fillNewSets writes many elements of one set in a row, which the kernel takes faster.
func (s *survey) fillNewSets(out *series, all []fragments) {
	if !slices.ContainsFunc(s.newSets, func(set *set) bool { return !set.isFilledByPackets() }) {
		return
	}
	const mostInARow, mostWaiting = 64, 16 << 10
	inARow := min(mostInARow, 1+mostWaiting/len(s.newSets))
	waiting := map[*set][]element{}
	written := map[sharedElement]bool{}
	collect := elementsOnly(func(e element) {
		if s.has(e.set) {
			return
		}
		if key, isShared := e.shared(); isShared {
			if written[key] {
				return
			}
			written[key] = true
		}
		row := append(waiting[e.set], e)
		if len(row) == inARow {
			out.addElements(s.family, row)
			out.mayCut()
			row = row[:0]
		}
		waiting[e.set] = row
	})
	for _, one := range all {
		s.layOut(collect, one)
	}
	for _, row := range waiting {
		out.addElements(s.family, row)
		out.mayCut()
	}
}

// mend puts the elements of one Service or PodSet right, in the sets that were there.
func (s *survey) mend(out *series, one fragments) {
	if !s.elementsDiffer() {
		return
	}
	var missing []element
	s.layOut(elementsOnly(func(e element) {
		if len(s.stale) > 0 {
			var scratch [maxKeySize]byte
			s.deleteStaleOf(out, ownerOf(e.set, e.appendKey(scratch[:0])))
		}
		if member := (setMember{e.set, e.fingerprint()}); s.missing[member] {
			delete(s.missing, member)
			missing = append(missing, e)
		}
	}), one)
	out.addElements(s.family, missing)
}

func (s *survey) deleteStaleOf(out *series, whose owner) {
	stale, found := s.stale[whose]
	if !found {
		return
	}
	out.deleteKeys(s.family, stale)
	delete(s.stale, whose)
}

// deleteStale takes each frontend that has gone out of all sets at once, so that none outlasts its source ranges.
func (s *survey) deleteStale(out *series) {
	for whose := range s.stale {
		s.deleteStaleOf(out, whose)
		out.mayCut()
	}
}

func (s *survey) alterChains(out *series, isDue func(*chain) bool) {
	for _, c := range s.alteredChains {
		if isDue(c) {
			out.addChain(s.family, c) // restores its policy
			out.flushChain(s.family, c.name)
			out.addRules(s.family, c)
		}
	}
}

// deleteObsolete goes in the order of destroy.
func (s *survey) deleteObsolete(out *series) {
	chains := s.obsoleteChains(false)
	for _, name := range chains {
		out.flushChain(s.family, name)
		out.mayCut()
	}
	for name := range s.found.sets {
		if s.sets[name] > 0 {
			continue
		}
		out.deleteSet(s.family, name)
		out.search(1, len(s.found.sets))
		out.mayCut()
		if !isAffinityMap(name) && !isPodSet(name) { // it may be large
			out.cut()
		}
	}
	for _, name := range chains {
		out.deleteChain(s.family, name)
		out.mayCut()
	}
}
