package annotation

import (
	"slices"
	"time"
)

// A Schedule is the windows in which a Service is to be awake.
type Schedule []windowRule

// A windowRule is one item of a Schedule: a weekly, or a Window that comes once.
type windowRule interface {
	// next returns the first window that closes after a time, or zero.
	next(now time.Time) Window
}

// A weekly opens on some days of each week.
type weekly struct {
	// days has those on which it opens.
	days [7]bool
	// opens and closes are by the wall clock, from the start of that day. closes may be on the next.
	opens, closes time.Duration
	zone          *time.Location
}

// A Window is one stretch of time, in the zone in which it was given.
type Window struct {
	Opens  time.Time `json:"opens"`
	Closes time.Time `json:"closes"`
}

const day = 24 * time.Hour

// Repeats reports whether some window opens every week.
func (s Schedule) Repeats() bool {
	return slices.ContainsFunc(s, func(w windowRule) bool {
		_, isWeekly := w.(weekly)
		return isWeekly
	})
}

// Next returns the window that is open at a time, or else the first to open. It is zero if none is to come.
func (s Schedule) Next(now time.Time) (next Window) {
	for _, w := range s {
		if window := w.next(now); !window.Opens.IsZero() && (next.Opens.IsZero() || window.Opens.Before(next.Opens)) {
			next = window
		}
	}
	return next
}

func (w Window) next(now time.Time) Window {
	if now.Before(w.Closes) {
		return w
	}
	return Window{}
}

// Layout returns how to print the window's times. The day of the week would not do for one that is far off, or long.
func (w Window) Layout(now time.Time) string {
	if w.Closes.Sub(now) > 8*day || w.Closes.Sub(w.Opens) > day+time.Hour {
		return "2006-01-02 15:04"
	}
	return "Mon 15:04"
}

func (w weekly) next(now time.Time) Window {
	year, month, today := now.In(w.zone).Date()
	// The wall clock is reckoned in UTC, where every day has 24 hours.
	for date := time.Date(year, month, today-1, 0, 0, 0, 0, time.UTC); ; date = date.Add(day) {
		if !w.days[date.Weekday()] {
			continue
		}
		closes := slices.MaxFunc(w.moments(date.Add(w.closes)), time.Time.Compare)
		if now.Before(closes) {
			return Window{slices.MinFunc(w.moments(date.Add(w.opens)), time.Time.Compare), closes}
		}
	}
}

// moments returns when the zone's clocks show a time. As daylight saving time ends they show some twice, and as
// it begins they skip some. Either way there are two moments to choose from, and a window takes the wider.
func (w weekly) moments(wall time.Time) []time.Time {
	var shown, skipped []time.Time
	for _, nearby := range []time.Time{wall.Add(-day), wall.Add(day)} {
		_, offset := nearby.In(w.zone).Zone()
		moment := wall.Add(-time.Duration(offset) * time.Second).In(w.zone)
		if _, actual := moment.Zone(); actual == offset {
			shown = append(shown, moment)
		} else {
			skipped = append(skipped, moment)
		}
	}
	if len(shown) > 0 {
		return shown
	}
	return skipped
}
