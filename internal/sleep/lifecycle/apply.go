package lifecycle

import (
	"maps"
	"slices"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// finish returns the outcome, with the requests that are due.
func (s *step) finish() *Outcome {
	s.describe()
	s.writes = s.wantedWrites()
	s.saveRecord()
	s.readPodOwners()
	s.findWakersPod()
	for _, service := range s.Services {
		s.memoryOf(service).waking = service.State.Phase == annotation.Waking
	}
	for _, a := range slices.Concat(s.wanted, s.writes) {
		if write, ok := a.Request.(request.Annotate); ok && write.Changes[annotation.PhaseKey] == string(annotation.Waking) {
			s.memories[write.Service.UID].waking = true
		}
		if s.requests.Admit(a, s.clock) {
			s.out.Actions = append(s.out.Actions, a)
		}
	}
	s.out.Group, s.out.Priority, s.out.Awaited = s.Group, s.priority(), s.awaitedByClients()
	return &s.out
}

// failure returns that of a request without which no sleep can begin.
func (s *step) failure() error {
	if s.spec.Phase == record.Settling {
		return nil // one that comes now aborts the sleep
	}
	for _, a := range s.writes {
		if err := s.requests.Failure(a.Request, time.Time{}); err != nil {
			return err
		}
	}
	for _, m := range s.Members {
		if err := s.requests.Failure(request.ReadPodOwners{Service: m.Name}, time.Time{}); err != nil && s.lacksPodOwners(m) {
			return err
		}
	}
	for _, r := range s.Sleepers {
		if err := s.requests.Failure(request.ReadScale{Workload: r}, time.Time{}); err != nil && !s.Watches(r) {
			return err
		}
	}
	return nil
}

// wantedWrites returns what makes the Services' annotations and our slices match the record. It has no policy.
func (s *step) wantedWrites() (writes []request.Action) {
	// What a client does not wait for must not get in the way of what another client does.
	background := max(s.priority(), request.ForWake)
	add := func(priority request.Priority, requests ...request.Request) {
		for _, r := range requests {
			writes = append(writes, request.Action{Request: r, Priority: priority})
		}
	}
	shares := s.sharesOf(s.restore)
	for _, service := range s.Services {
		wanted := s.stateAnnotations(service, shares[service])
		if !s.in.ByHand {
			maps.Copy(wanted, s.NodeSettings(service))
			wanted[annotation.Workloads] = s.WorkloadsToRemember(service, s.memoryOf(service).podOwners)
		}
		changes := maps.Clone(wanted)
		maps.DeleteFunc(changes, func(key, value string) bool {
			old, has := service.Annotations[key]
			return old == value && has == (value != "")
		})
		if w := s.wake; len(changes) > 0 && w != nil && (w.released[service.Name] || w.service == service.Name) {
			add(w.priority, request.Annotate{Service: service.Service, Wanted: wanted, Changes: changes})
		} else if len(changes) > 0 {
			add(background, request.Annotate{Service: service.Service, Wanted: wanted, Changes: changes})
		}
		add(background, request.ForSlices(service.Placeholders, s.wantedPlaceholders(service))...)
	}
	if pods := s.facts.Listed; !pods.Unlisted && !s.in.ByHand {
		add(background, request.ForSlices(s.PodSlices(), pods.Wanted)...)
	}
	return writes
}

// sharesOf returns the workloads whose counts each member keeps a copy of: its own, and for the first member that
// sleeps also those that are no member's.
func (s *step) sharesOf(counts workload.Counts) map[*group.Service][]workload.Ref {
	shares := make(map[*group.Service][]workload.Ref, len(s.Members))
	rest := maps.Clone(counts)
	for _, m := range s.Members {
		shares[m] = s.WithScalers(m.Targets)
		for _, r := range shares[m] {
			delete(rest, r)
		}
	}
	if len(s.Members) > 0 {
		first := s.Members[max(0, slices.IndexFunc(s.Members, s.sleepsWithGroup))]
		all := slices.Concat(shares[first], rest.Refs())
		shares[first] = all[:min(len(all), annotation.MaxListLength)]
	}
	return shares
}

func (s *step) annotatedPhase() annotation.Phase {
	switch {
	case s.spec.Forced:
		return annotation.Forced
	case s.spec.Phase == record.Settling:
		return annotation.Settling
	}
	return annotation.NoPhase
}

// stateAnnotations returns the values that a Service is to have. It leaves out those that are to stay as they are.
func (s *step) stateAnnotations(service *group.Service, share []workload.Ref) map[string]string {
	wanted, m := map[string]string{}, s.memoryOf(service)
	isMember := s.IsMember(service)
	sleeps := (s.spec.Phase == record.Settling || s.spec.Phase == record.Asleep) && isMember && s.sleepsWithGroup(service)
	switch {
	case s.awaitsAnswer(service) || sleeps && !s.spec.IdledByOthers && !s.store.hasPhase(s.spec):
		return wanted
	case sleeps && s.spec.IdledByOthers:
		wanted[annotation.PhaseKey] = ""
	case sleeps:
		m.idledAt = s.spec.IdledAt
		wanted[annotation.IdledAt] = s.spec.IdledAt.Format(time.RFC3339)
		wanted[annotation.PhaseKey] = string(s.annotatedPhase())
		wanted[annotation.UnidleTargets] = annotation.EncodeTargets(s.restore.Targets(share))
		if s.spec.Phase == record.Settling && !service.State.IdledAt.Equal(s.spec.IdledAt) { // a later one is for the next wake
			wanted[annotation.AwakeUntil] = ""
		}
	case s.wake != nil && service.State.Idled() && !s.wake.released[service.Name]:
		m.idledAt = service.State.IdledAt
		aboutToBeReleased := !s.wake.awaited[service.Name] || s.wake.interruptsSleep && service.Ready
		if aboutToBeReleased && !s.in.ByHand { // the release would have to wait for this write
			return wanted
		}
		wanted[annotation.PhaseKey] = string(annotation.Waking)
	default:
		s.addAwakeAnnotations(wanted, service, share)
	}
	s.addHealthAndSavings(wanted, service, isMember)
	return wanted
}

// awaitsAnswer reports whether a Service's request to sleep must stay as it is. Once that has gone, wakeproxy idle
// reads the refusal from the record.
func (s *step) awaitsAnswer(service *group.Service) bool {
	refusal := s.status.LastRefusal
	unstored := s.store.lacksRefusal(refusal) && s.clock.Within(writeWait, refusal.At)
	return service.State.Phase == annotation.Requested && s.sleepRequested || unstored && (service.State.Phase == annotation.Requested || service.State.Forced())
}

// addAwakeAnnotations removes the state, so that the nodes let the connections go. The counts that are still needed stay.
func (s *step) addAwakeAnnotations(wanted map[string]string, service *group.Service, share []workload.Ref) {
	wanted[annotation.IdledAt], wanted[annotation.PhaseKey] = "", ""
	if service.State.Idled() {
		s.memoryOf(service).idledAt = service.State.IdledAt
		wanted[annotation.OpenShiftIdledAt], wanted[annotation.OpenShiftTargets] = "", ""
	}
	stillWaking := s.wake != nil && s.wake.awaited[service.Name] && !s.wake.released[service.Name]
	counts := workload.Counts{}
	for _, r := range slices.Concat(share, s.CountsOf(service.State.Targets).Refs()) {
		if s.isUnrestored(r) && slices.Contains(share, r) && (service.Stopped[r] > 0 || s.whyUnrestored(r) != nil) {
			wanted[annotation.PhaseKey] = string(annotation.Waking)
			counts[r] = s.restore[r]
		} else if stillWaking && s.isToBeRestored(r) && service.Annotations[annotation.UnidleTargets] != "" {
			counts[r] = s.restore[r]
		} else if s.scaledDownByOthers[r] > 0 {
			counts[r] = s.scaledDownByOthers[r]
		}
	}
	wanted[annotation.UnidleTargets] = annotation.EncodeTargets(counts.Targets(counts.Refs()))
	if w := s.wake; w != nil && service.Policy.IdleAfter > 0 && w.keepAwakeUntil.After(service.State.AwakeUntil) {
		wanted[annotation.AwakeUntil] = w.keepAwakeUntil.Format(time.RFC3339)
	} else if !service.Policy.TakesPart() {
		wanted[annotation.AwakeUntil] = ""
	}
}

// addHealthAndSavings adds what the nodes tell probes, and show on the waiting page.
func (s *step) addHealthAndSavings(wanted map[string]string, service *group.Service, isMember bool) {
	idledAt, changes := wanted[annotation.IdledAt]
	isAwake := changes && idledAt == ""
	switch {
	case !service.Policy.AnswersHTTP() || !service.Policy.Holds() || service.Ready && isAwake:
		wanted[annotation.WakeFailed] = ""
	case s.memoryOf(service).lastWakeFailed:
		wanted[annotation.WakeFailed] = "true"
	}
	// A new usual time of a wake is not worth a write of its own.
	shown := service.State.Savings
	shown.WakeMillis = s.status.Savings.WakeMillis
	switch {
	case !isMember || !service.Policy.TakesPart() && isAwake:
		wanted[annotation.SavingsKey] = ""
	case shown.Encode() != s.status.Savings.Encode() || changes && service.Annotations[annotation.IdledAt] != idledAt || shown.Encode() == "":
		wanted[annotation.SavingsKey] = s.status.Savings.Encode()
	}
}

func (s *step) wantedPlaceholders(service *group.Service) []*discoveryv1.EndpointSlice {
	isUp := func(r workload.Ref) bool { return s.Workloads[r] != nil && s.replicas(r) > 0 }
	scaledDown := s.allAtZero(service.Targets) || !slices.ContainsFunc(service.Uses, isUp) && (len(service.Targets) > 0 || service.Policy.NoTargets)
	switch {
	case service.Policy.NoPlaceholder || service.Policy.Paused || s.in.GiveUp:
		return nil
	case !service.State.Own && (!service.Policy.OptedIn || service.IsUp() || s.MisreadsPlaceholder(service) != nil):
		return nil
	case service.State.Own:
		return service.WantedPlaceholders(s.in.Fleet, s.in.ByHand)
	}
	// Pods may start more slowly than a wake's time-out. Their clients must be held, and counted, until then.
	return service.WantedPlaceholders(s.in.Fleet, s.in.ByHand || !scaledDown)
}
