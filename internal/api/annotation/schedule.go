package annotation

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // the image has no zone files

	"k8s.io/utils/lru"
)

// A Schedule is the windows in which a Service is to be awake.
type Schedule []weekly

// A weekly is one item of a Schedule.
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

var (
	weeklyForm = regexp.MustCompile(`^(\w{3})(?:-(\w{3}))?\s+(\d\d?):([0-5]\d)-(\d\d?):([0-5]\d)\s+([A-Z][\w/+-]*)$`)
	dayNames   = []string{"sun", "mon", "tue", "wed", "thu", "fri", "sat"}
)

func parseWeekly(text string) (w weekly, err error) {
	bad := func(fault string) error {
		return fmt.Errorf("%.80q %s; want windows such as Mon-Fri 08:00-19:00 Europe/Berlin, with commas between them", text, fault)
	}
	parts := weeklyForm.FindStringSubmatch(text)
	if parts == nil {
		return weekly{}, bad("is not days, times and a time zone")
	}
	first := slices.Index(dayNames, strings.ToLower(parts[1]))
	last := first
	if parts[2] != "" {
		last = slices.Index(dayNames, strings.ToLower(parts[2]))
	}
	if first < 0 || last < 0 {
		return weekly{}, bad("has an unknown day")
	}
	for i := range (last-first+7)%7 + 1 {
		w.days[(first+i)%7] = true
	}
	w.opens = timeOfDay(parts[3], parts[4])
	w.closes = timeOfDay(parts[5], parts[6])
	switch {
	case w.opens >= day || w.closes > day:
		return weekly{}, bad("has a time past the end of the day")
	case w.closes == w.opens:
		return weekly{}, bad("closes as it opens, and a whole day is 00:00-24:00")
	case w.closes < w.opens:
		w.closes += day
	}
	w.zone = zoneNamed(parts[7])
	if w.zone == nil {
		return weekly{}, bad("has an unknown time zone")
	}
	return w, nil
}

// zones spares reading a zone's file for each decision.
var zones = lru.New(256)

// zoneNamed returns nil if there is none.
func zoneNamed(name string) *time.Location {
	if zone, known := zones.Get(name); known {
		return zone.(*time.Location)
	}
	zone, err := time.LoadLocation(name)
	// Local would be one zone for the controller, and another for the command line.
	if err != nil || zone == time.Local {
		return nil
	}
	zones.Add(name, zone)
	return zone
}

func timeOfDay(hours, minutes string) time.Duration {
	h, _ := strconv.Atoi(hours) // both are digits
	m, _ := strconv.Atoi(minutes)
	return time.Duration(h)*time.Hour + time.Duration(m)*time.Minute
}

// Next returns the window that is open at a time, or else the first to open. It is zero for an empty Schedule.
func (s Schedule) Next(now time.Time) (next Window) {
	for _, w := range s {
		if window := w.next(now); next.Opens.IsZero() || window.Opens.Before(next.Opens) {
			next = window
		}
	}
	return next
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
