package check

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/blocker"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

// NamespaceFacts are all that the check of a namespace goes by.
type NamespaceFacts struct {
	Namespace *corev1.Namespace
	Chart     group.ChartDefaults
	// Input lacks its Settings.
	lifecycle.Input
	Inspection group.Inspection
	// DaemonSets has their metadata.
	DaemonSets []metav1.Object
	// Forbidden names what the user may not read.
	Forbidden []string
}

// A Forecast says what would sleep in a namespace.
type Forecast struct {
	Name string `json:"name"`
	// Assumed has the annotations that the Namespace was given for the forecast, as name=value.
	Assumed []string `json:"assumed"`
	Groups  []Group  `json:"groups"`
	// Frees is the sum for the groups that would sleep.
	Frees record.Resources `json:"frees"`
}

// A Group would sleep and wake as one, or else stay up as one.
type Group struct {
	// Name is that of its SleepGroup.
	Name           string           `json:"name"`
	Sleeps         bool             `json:"sleeps"`
	Services       []Service        `json:"services"`
	OtherWorkloads []string         `json:"otherWorkloads,omitempty"`
	Settings       []record.Setting `json:"settings,omitempty"`
	Frees          record.Resources `json:"frees"`
}

// A Service is one of a Group.
type Service struct {
	Name    string   `json:"name"`
	Targets []string `json:"targets"`
	// Hold is packet or relay, or "" if no connection to the Service would wait.
	Hold string `json:"hold,omitempty"`
}

// Assume returns the Settings that the Namespace would have with some more annotations, and all that it was given. One
// that would still not have opted in is given idle-after too.
func (f *NamespaceFacts) Assume(more annotation.Defaults) (*group.Settings, annotation.Defaults) {
	given, namespace := annotation.Defaults{}, f.Namespace.DeepCopy()
	maps.Copy(given, more)
	settings := func() *group.Settings {
		for key, value := range given {
			metav1.SetMetaDataAnnotation(&namespace.ObjectMeta, key, value)
		}
		return group.OfNamespace(namespace, f.Chart)
	}
	defaults := settings().Defaults
	policy := annotation.ParseWith(nil, defaults)
	if policy.Observe && more[annotation.Observe] == "" {
		given[annotation.Observe] = "false"
	}
	if defaults[annotation.IdleAfter] == "" && !policy.ScheduleAlone {
		given[annotation.IdleAfter] = annotation.DefaultIdleAfter.String()
	}
	return settings(), given
}

// Namespace checks what would sleep if a namespace opted in, and had some more annotations.
func Namespace(f *NamespaceFacts, more annotation.Defaults) *Report {
	r := &Report{Namespace: &Forecast{Name: f.Namespace.Name, Assumed: []string{}, Groups: []Group{}}}
	if len(f.Forbidden) > 0 {
		r.couldRead(fmt.Errorf("you may not read %s", strings.Join(f.Forbidden, ", ")), "everything")
	}
	in := f.Input
	in.Settings = group.OfNamespace(f.Namespace, f.Chart)
	namespace, forecasts := lifecycle.Foresee(in, f.Inspection)
	r.addAnnotationsInVain(f, forecasts)
	if settings, given := f.Assume(more); len(given) > 0 {
		for _, key := range slices.Sorted(maps.Keys(given)) {
			r.Namespace.Assumed = append(r.Namespace.Assumed, record.Line(annotation.Short(key)+"="+given[key]))
		}
		in.Settings = settings
		namespace, forecasts = lifecycle.Foresee(in, f.Inspection)
	}
	var groups []*group.Group
	for _, forecast := range forecasts {
		r.addGroup(forecast)
		groups = append(groups, forecast.Group)
	}
	for _, why := range namespace.LeftRunning(groups) {
		r.add(Note, record.Reason(lifecycle.KeepsRunning), why.Cause+", so it would keep running", cmp.Or(why.Remedy, "see Operators in docs/compatibility.md"))
	}
	return r.finish()
}

// addAnnotationsInVain takes the groups as they are, with nothing assumed. It adds the labels and annotations that the controller does not read.
func (r *Report) addAnnotationsInVain(f *NamespaceFacts, forecasts []lifecycle.Forecast) {
	for _, forecast := range forecasts {
		for _, b := range forecast.Blockers {
			if b.Reason == blocker.NoEffect && forecast.IsOwnersWish() {
				r.add(Problem, b.Reason, about(b.Blocker), b.Remedy)
			}
		}
		for _, w := range forecast.Status.Warnings {
			if w.Reason == blocker.NoEffect {
				r.add(Problem, w.Reason, about(record.Blocker(w)), w.Remedy)
			}
		}
	}
	const annotateIt, moveIt = "make it an annotation, with kubectl annotate", "put it on a Service, or on the Namespace"
	r.addUnread("label", annotation.OwnersOf(f.Namespace.Labels), "namespace/"+f.Namespace.Name, annotateIt)
	for _, o := range f.Services {
		r.addUnread("label", annotation.OwnersOf(o.Labels), "service/"+o.Name, annotateIt)
	}
	for _, o := range f.Ingresses {
		r.addUnread("annotation", annotation.NamespaceDefaults(o.Annotations), "ingress/"+o.Name, moveIt)
	}
	for _, o := range f.DaemonSets {
		r.addUnread("annotation", annotation.NamespaceDefaults(o.GetAnnotations()), "daemonset/"+o.GetName(), moveIt)
	}
}

// addUnread names the first of an object's labels or annotations that nothing reads, if there is one.
func (r *Report) addUnread(what string, unread map[string]string, object, remedy string) {
	if len(unread) > 0 {
		key := slices.Min(slices.Collect(maps.Keys(unread)))
		r.add(Problem, blocker.NoEffect, fmt.Sprintf("the %s %s on %s has no effect", what, key, object), remedy)
	}
}

// byChoice has the blockers by which an owner asks for a group to stay up.
var byChoice = []record.Reason{blocker.Paused, blocker.NeverSleeps, blocker.Observed, blocker.NoIdleAfter}

func (r *Report) addGroup(forecast lifecycle.Forecast) {
	status := forecast.Status
	g := Group{Name: forecast.Name, Sleeps: true, Services: []Service{}, OtherWorkloads: status.OtherWorkloads, Settings: status.Settings, Frees: status.Frees}
	for _, b := range forecast.Blockers {
		switch {
		case b.Reason == blocker.FrontEnd: // each Service's is told below
			g.Sleeps = false
		case b.Reason == blocker.NoEffect && forecast.Subject == nil: // the settings may only be assumed
			if !slices.ContainsFunc(r.Findings, func(told Finding) bool { return told.Message == b.Message }) {
				r.add(Note, b.Reason, "nothing here could sleep: "+b.Message, b.Remedy)
			}
		case b.Effects&blocker.Doubt != 0:
			r.add(Unknown, b.Reason, b.Message, "run this with the right to list pods and their metrics, or else "+b.Remedy)
		case slices.Contains(byChoice, b.Reason):
			g.Sleeps = false
			r.add(Note, b.Reason, about(b.Blocker), b.Remedy)
		case b.Effects&blocker.Passes != 0:
			r.add(Note, b.Reason, about(b.Blocker)+", so it would not sleep just now", cmp.Or(b.Remedy, "wait for that to end"))
		default:
			g.Sleeps = false
			r.add(Problem, b.Reason, about(b.Blocker), cmp.Or(b.Remedy, fmt.Sprintf("to leave it out, give that workload %s: %s", annotation.IdleAfter, annotation.Never)))
		}
	}
	for _, w := range status.Warnings {
		if w.Reason != record.Reason(lifecycle.KeepsRunning) { // those are among all that are left running
			r.add(Problem, w.Reason, about(record.Blocker(w)), w.Remedy)
		}
	}
	for _, s := range slices.Concat(forecast.Members, forecast.Bystanders) {
		described := Service{Name: s.Name, Targets: []string{}}
		for _, target := range s.Targets {
			described.Targets = append(described.Targets, record.Line(target.String()))
		}
		if s.CanBeCalled() {
			described.Hold = forecast.HoldOf(s)
		}
		g.Services = append(g.Services, described)
		if why := blocker.BehindFrontEnd(forecast.Group, s); why != nil {
			r.add(Problem, blocker.FrontEnd, "Service "+s.Name+": "+why.Cause, why.Remedy)
		}
	}
	if len(forecast.Members) == 0 && !forecast.IsUnit {
		return
	}
	if r.Namespace.Groups = append(r.Namespace.Groups, g); g.Sleeps {
		r.Namespace.Frees = r.Namespace.Frees.Plus(g.Frees, 1)
	}
}
