package annotation

import (
	"cmp"
	"encoding/json"
	"errors"
	"time"
)

// Savings is the record of a Service's sleeps, or of those that it would have had.
type Savings struct {
	// Observed is set if none of them was real.
	Observed bool `json:"observed,omitempty"`
	// AsleepSeconds and Wakes count the sleeps that have ended.
	AsleepSeconds int64 `json:"asleepSeconds"`
	Wakes         int64 `json:"wakes"`
	// AsleepSince is the start of the one that has not, or zero.
	AsleepSince time.Time `json:"asleepSince,omitzero"`
	// WakeMillis is how long a wake usually takes, or 0.
	WakeMillis int64 `json:"wakeMillis,omitempty"`
}

// Begin returns the record with a sleep that starts at a time.
func (s Savings) Begin(at time.Time) Savings {
	if s.AsleepSince.IsZero() {
		s.AsleepSince = at.UTC().Truncate(time.Second)
	}
	return s
}

// End returns the record with its sleep, if it has one, ended by a wake.
func (s Savings) End(at time.Time) Savings {
	if !s.AsleepSince.IsZero() {
		s.AsleepSeconds += int64(max(0, at.Sub(s.AsleepSince)) / time.Second)
		s.Wakes++
		s.AsleepSince = time.Time{}
	}
	return s
}

// WithWake returns the record with one more time to go by. The latest counts as much as all before it.
func (s Savings) WithWake(took time.Duration) Savings {
	s.WakeMillis = (cmp.Or(s.WakeMillis, took.Milliseconds()) + took.Milliseconds()) / 2
	return s
}

// UsualWake returns 0 if it is not known.
func (s Savings) UsualWake() time.Duration {
	return time.Duration(min(max(0, s.WakeMillis), maxHoldTimeout.Milliseconds())) * time.Millisecond
}

// Encode returns the value of the annotation SavingsKey, which is "" while there is nothing to tell.
func (s Savings) Encode() string {
	if s.Wakes == 0 && s.AsleepSince.IsZero() {
		return ""
	}
	text, _ := json.Marshal(s) // it has nothing that can fail
	return string(text)
}

func parseSavings(value string) (s Savings, err error) {
	if err := json.Unmarshal([]byte(value), &s); err != nil || s.AsleepSeconds < 0 || s.Wakes < 0 {
		return Savings{}, errors.New(`want an object such as {"asleepSeconds":3600,"wakes":2}`)
	}
	return s, nil
}
