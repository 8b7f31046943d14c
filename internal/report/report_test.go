package report

import (
	"reflect"
	"strings"
	"testing"
)

// stored is format 1, as it is in Leases. Every later release must read it.
const stored = `{"version":1,"intervalMs":10000,"services":{"shop/web":{"quietMs":61000,"used":true,"idledAt":1767366245,"cannotHold":true}}}`

func TestStoredFormat(t *testing.T) {
	want := Report{1, 10000, map[string]Service{"shop/web": {61000, true, 1767366245, true}}}
	if got, err := Decode(stored); err != nil || !reflect.DeepEqual(got, want) || want.Encode() != stored {
		t.Errorf("read %+v, %v; wrote %s", got, err, want.Encode())
	}
	if _, err := Decode(`{"version":2}`); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("a later version gave %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(stored)
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := Decode(text); err == nil && 3*r.Interval.Duration() < 0 {
			t.Errorf("the interval %d overflows", r.Interval)
		}
	})
}
