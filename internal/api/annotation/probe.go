package annotation

import (
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
)

// Reprobe goes on a starting pod, and counts how often the controller has had kubelet probe it again. A pod that has
// any other value is left alone.
const Reprobe = prefix + "reprobe"

// WaitForKubelet is the value of the annotation ReadinessProbes if only kubelet can tell that the pods are ready.
// An older agent takes it for a bad value, and then waits for kubelet too.
const WaitForKubelet = "wait-for-kubelet"

// A Probe is one of a pod's HTTP or TCP probes, with all that a node needs to make it.
type Probe struct {
	Scheme Scheme `json:"scheme"`
	Port   uint16 `json:"port"`
	// Path, which may have a query, and Headers are for HTTP and HTTPS.
	Path    string      `json:"path,omitempty"`
	Headers http.Header `json:"headers,omitempty"`
}

// A Scheme is a kind of Probe.
type Scheme string

// The schemes.
const (
	TCP   Scheme = "tcp"
	HTTP  Scheme = "http"
	HTTPS Scheme = "https"
)

func (p Probe) malformed() bool {
	// Any other start of a path could name another host.
	isRequest := (p.Scheme == HTTP || p.Scheme == HTTPS) && strings.HasPrefix(p.Path, "/")
	return p.Port == 0 || p.Scheme != TCP && !isRequest
}

// EncodeProbes returns the value of the annotation ReadinessProbes, which is "" for none.
func EncodeProbes(probes []Probe) string {
	if len(probes) == 0 {
		return ""
	}
	text, _ := json.Marshal(probes) // it has nothing that can fail
	return string(text)
}

func parseProbes(value string) (probes []Probe, err error) {
	if err := json.Unmarshal([]byte(value), &probes); err != nil || len(probes) > MaxListLength || slices.ContainsFunc(probes, Probe.malformed) {
		return nil, errors.New(`want a list such as [{"scheme":"http","port":8080,"path":"/ready"}]`)
	}
	return probes, nil
}
