package annotation

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/wakeproxy/wakeproxy/rules"
)

// The annotations that say how a Service is served. They have nothing to do with sleep.
const (
	Balance          = prefix + "balance"
	ResetConnections = prefix + "reset-connections"
	// Weight and CiliumWeight are for an EndpointSlice.
	Weight       = prefix + "weight"
	CiliumWeight = "service.cilium.io/weight"
)

var trafficKeys = []string{Balance, ResetConnections, Weight}

// DefaultWeight is Cilium's too.
const DefaultWeight = 100

// Traffic is what those annotations of a Service say. A bad value counts as none.
type Traffic struct {
	// Balance is nil if the node's default applies.
	Balance *rules.Balance
	Resets  bool
	Errors  []error
}

// Any reports whether the Service asks for something, rightly or not.
func (t *Traffic) Any() bool { return t.Balance != nil || t.Resets || len(t.Errors) > 0 }

var noTraffic = &Traffic{}

// ParseTraffic reads a Service's annotations. The result must not be changed.
func ParseTraffic(annotations map[string]string) *Traffic {
	t := noTraffic
	for _, key := range trafficKeys {
		value, has := annotations[key]
		if !has {
			continue
		}
		t = new(*t)
		if err := t.set(key, trim(value)); err != nil {
			t.Errors = append(t.Errors, badValue(describe(key, true), value, err))
		}
	}
	return t
}

func (t *Traffic) set(key, value string) (err error) {
	switch key {
	case Balance:
		if balance, ok := ParseBalance(value); ok {
			t.Balance = &balance
			return nil
		}
		return errors.New("want " + BalanceNames)
	case ResetConnections:
		t.Resets, err = boolean(value, false)
		return err
	default:
		return errors.New("it belongs on an EndpointSlice")
	}
}

// Balances lists every way to balance.
var Balances = []rules.Balance{rules.Random, rules.RoundRobin, rules.SourceHash, rules.FlowHash}

// BalanceNames lists them for a message.
const BalanceNames = "random, round-robin, source-hash or flow-hash"

// ParseBalance reads the name of a way to balance.
func ParseBalance(name string) (rules.Balance, bool) {
	at := slices.IndexFunc(Balances, func(b rules.Balance) bool { return is(name, b.String()) })
	if at < 0 {
		return rules.Random, false
	}
	return Balances[at], true
}

// ParseWeight reads an EndpointSlice's annotations. Ours goes before Cilium's, and with an error the weight is the default.
func ParseWeight(annotations map[string]string) (uint16, error) {
	for _, key := range []string{Weight, CiliumWeight} {
		value, has := annotations[key]
		if !has {
			continue
		}
		weight, err := strconv.ParseUint(trim(value), 10, 16)
		if err != nil {
			return DefaultWeight, badValue(describe(key, true), value, errors.New("want a whole number from 0 to 65535"))
		}
		return uint16(weight), nil
	}
	return DefaultWeight, nil
}

func badValue(what, value string, err error) error {
	return fmt.Errorf("%s has the value %.80q: %w", what, value, err)
}
