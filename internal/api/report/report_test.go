package report

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

// inLease is the format as the last release writes it, which today's controller must read while the nodes are upgraded.
const inLease = `{"version":2,"intervalMs":10000,"watchedMs":900000,"proxyName":"p","cannotHold":true,"confirms":4711,` +
	`"services":{"shop/web":{"quietMs":61000,"used":true,"client":"10.244.1.2","cannotHold":true}},"alsoUsed":{"shop/db":{"quietMs":5,"used":true}}}`

func TestTheFormat(t *testing.T) {
	want := Report{
		Version: 2, Interval: 10000, Watched: 900000, ProxyName: "p", CannotHold: true, Confirms: 4711,
		Services: map[string]Service{"shop/web": {Quiet: 61000, Used: true, Client: netip.MustParseAddr("10.244.1.2"), CannotHold: true}},
		AlsoUsed: map[string]Service{"shop/db": {Quiet: 5, Used: true}},
	}
	if got, err := Decode(inLease); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v, %v", got, err)
	}
	if got := want.Encode(); got != inLease {
		t.Errorf("wrote %s", got)
	}
	for _, other := range []string{"1", "3"} {
		if _, err := Decode(`{"version":` + other + `}`); err == nil || !strings.Contains(err.Error(), "has version "+other) {
			t.Errorf("version %s gave %v", other, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(inLease)
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := Decode(text); err == nil && (3+HeartbeatIntervals)*r.Interval.Duration() < 0 {
			t.Errorf("the interval %d overflows", r.Interval)
		}
	})
}
