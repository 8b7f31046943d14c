package lifecycle

import (
	"errors"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/blocker"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// A Forecast is what the controller would find of a group that nothing uses.
type Forecast struct {
	*group.Group
	Phase    record.Phase
	Blockers []blocker.Blocker
	// Status has the members, the settings, the warnings, and what a sleep would free.
	Status record.Status
}

var errNotAsked = errors.New("the nodes have not been asked")

// Foresee takes all objects of a namespace, and an inspection of all of its pods. It changes no phase, and asks for nothing.
func Foresee(in Input, inspection group.Inspection) (*group.Namespace, []Forecast) {
	in.Fleet.Err, in.Pods, in.PodsListed = errNotAsked, inspection.Pods, inspection.Err == nil
	namespace, groups := group.Resolve(in.Objects, in.Limits)
	pods := map[workload.Ref][]*group.Pod{}
	for _, p := range inspection.Pods {
		of := namespace.WorkloadOf(p)
		pods[of] = append(pods[of], p)
	}
	c, byGroup := &clock.Clock{Now: in.Now}, map[*group.Group]*step{}
	for _, g := range groups {
		byGroup[g] = newStep(nil, g, &in, c, byGroup)
	}
	var forecasts []Forecast
	for _, g := range groups {
		s, own := byGroup[g], inspection
		own.Pods = nil
		for _, r := range g.Sleepers {
			own.Pods = append(own.Pods, pods[r]...)
		}
		if len(g.Sleepers) > 0 {
			s.facts.TakeInspection(own)
		}
		s.updateFacts()
		s.blockers = blocker.FindWhileUnused(&s.facts)
		s.describe()
		forecasts = append(forecasts, Forecast{g, s.spec.Phase, s.blockers, s.status})
	}
	return namespace, forecasts
}
