package report

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

// These are the formats as they are in Leases. Every later release must read them.
const (
	stored1 = `{"version":1,"intervalMs":10000,"services":{"shop/web":{"quietMs":61000,"used":true,"idledAt":1767366245,"cannotHold":true}}}`
	stored2 = `{"version":2,"intervalMs":10000,"watchedMs":900000,"proxyName":"p","cannotHold":true,"confirms":4711,` +
		`"services":{"shop/web":{"quietMs":61000,"used":true,"client":"10.244.1.2","cannotHold":true}},"alsoUsed":{"shop/db":{"quietMs":5,"used":true}}}`
)

func TestStoredFormats(t *testing.T) {
	first := Report{Version: 1, Interval: 10000, Services: map[string]Service{"shop/web": {Quiet: 61000, Used: true, IdledAt: 1767366245, CannotHold: true}}}
	second := Report{
		Version: 2, Interval: 10000, Watched: 900000, ProxyName: "p", CannotHold: true, Confirms: 4711,
		Services: map[string]Service{"shop/web": {Quiet: 61000, Used: true, Client: netip.MustParseAddr("10.244.1.2"), CannotHold: true}},
		AlsoUsed: map[string]Service{"shop/db": {Quiet: 5, Used: true}},
	}
	for text, want := range map[string]Report{stored1: first, stored2: second} {
		if got, err := Decode(text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("read %+v, %v from %s", got, err, text)
		}
	}
	if got := second.Encode(); got != stored2 {
		t.Errorf("wrote %s", got)
	}
	if _, err := Decode(`{"version":3}`); err == nil || !strings.Contains(err.Error(), "version 3") {
		t.Errorf("a later version gave %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(stored1)
	f.Add(stored2)
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := Decode(text); err == nil && (3+HeartbeatIntervals)*r.Interval.Duration() < 0 {
			t.Errorf("the interval %d overflows", r.Interval)
		}
	})
}
