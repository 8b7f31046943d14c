package annotation

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Defaults are annotations that a Service takes from its Namespace or from another Service. Its own win.
type Defaults map[string]string

// inheritable has the owner's annotations that mean the same for any Service.
var inheritable = []string{
	IdleAfter, Unidle, HoldTimeout, Hold, Release, IgnoreSources, IgnorePorts, IgnoreSilent, Paused, Placeholder, Awake, Observe,
	ProbePaths, ProbeAgents, WaitingPage, LocalData, CPUThreshold,
}

// onlyForNamespace has the defaults that a Service cannot have by itself.
var onlyForNamespace = []string{Together, CronJobs}

// maxDefaultLength bounds a value that is copied to every Service of a namespace.
const maxDefaultLength = 16 << 10

// NamespaceDefaults returns all of a Namespace's annotations that have our prefix. One that is misspelt or out
// of place is among them, so that it keeps the Services awake.
func NamespaceDefaults(annotations map[string]string) Defaults {
	defaults := Defaults(maps.Clone(annotations))
	maps.DeleteFunc(defaults, func(key, _ string) bool { return !strings.HasPrefix(key, prefix) })
	return defaults
}

// OwnersOf returns a Service's annotations without those that hold state, which take longest to read.
func OwnersOf(annotations map[string]string) map[string]string {
	owners := map[string]string{}
	for _, key := range ownersKeys {
		if value, has := annotations[key]; has {
			owners[key] = value
		}
	}
	return owners
}

// IsAboutTraffic reports whether an annotation says how a Service is served, and so has nothing to do with sleep.
func IsAboutTraffic(key string) bool { return slices.Contains(trafficKeys, key) }

// With returns d, and over it what a Service with these annotations hands on to those that follow it.
func (d Defaults) With(annotations map[string]string) Defaults {
	both := Defaults{}
	maps.Copy(both, d)
	for _, key := range inheritable {
		if value, has := annotations[key]; has {
			both[key] = value
		}
	}
	return both
}

// Together reports whether they make a namespace one unit.
func (d Defaults) Together() bool {
	together, _ := boolean(trim(d[Together]), false) // ParseWith tells of a bad value
	return together
}

// Encode returns the value of the annotation Inherited, which is "" for none. A bad default is left out: a node
// would ignore it, and it may be of any size.
func (d Defaults) Encode() string {
	short := map[string]string{}
	for key, value := range d {
		var p Policy
		if known(key) && checkPlace(key, value, true) == nil && p.set(key, trim(value)) == nil {
			short[Short(key)] = value
		}
	}
	_, hasIdleAfter := d[IdleAfter]
	if hasIdleAfter && short["idle-after"] == "" && short["observe"] == "" {
		short["unidle"] = "true" // a bad idle-after opts the Service in all the same
	}
	if len(short) == 0 {
		return ""
	}
	text, _ := json.Marshal(short) // it has nothing that can fail
	return string(text)
}

// InheritedBy returns the defaults that the controller has written on a Service.
func InheritedBy(annotations map[string]string) Defaults {
	defaults, _ := decodeDefaults(annotations[Inherited]) // Parse tells of a bad value
	return defaults
}

func decodeDefaults(value string) (Defaults, error) {
	if value == "" {
		return nil, nil
	}
	var short map[string]string
	if err := json.Unmarshal([]byte(value), &short); err != nil {
		return nil, errors.New(`want an object such as {"idle-after":"10m"}`)
	}
	defaults := Defaults{}
	for name, value := range short {
		defaults[prefix+name] = value
	}
	return defaults, nil
}

// checkPlace returns an error for an annotation on the wrong kind of object, or too long to be a default.
func checkPlace(key, value string, inherited bool) error {
	switch {
	case inherited && len(value) > maxDefaultLength:
		return fmt.Errorf("a default can have at most %d bytes", maxDefaultLength)
	case slices.Contains(onlyForNamespace, key) && !inherited:
		return errors.New("it belongs on the Namespace")
	case inherited && !slices.Contains(inheritable, key) && !slices.Contains(onlyForNamespace, key):
		return errors.New("it belongs on a Service, and not on the Namespace")
	}
	return nil
}
