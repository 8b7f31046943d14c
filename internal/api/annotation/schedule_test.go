package annotation

import (
	"fmt"
	"testing"
	"time"
)

func TestTheNextWindow(t *testing.T) {
	const office, berlin, newYork = "Mon-Fri 08:00-19:00 Europe/Berlin", " Europe/Berlin", " America/New_York"
	// All times are of 2026, in UTC. In Berlin the clocks change on 29 March and 25 October, both at 01:00.
	for _, c := range []struct{ name, schedule, now, want string }{
		{"before it", office, "01-05 06:59", "01-05 07:00 to 01-05 18:00"},
		{"in it", office, "01-05 17:59", "01-05 07:00 to 01-05 18:00"},
		{"as it closes", office, "01-05 18:00", "01-06 07:00 to 01-06 18:00"},
		{"over a weekend with a change", office, "03-27 18:00", "03-30 06:00 to 03-30 17:00"},
		{"past midnight", "Fri 22:00-02:00 UTC", "01-10 01:00", "01-09 22:00 to 01-10 02:00"},
		{"days around the week's end", "sat-MON 9:00-24:00 UTC", "01-05 23:00", "01-05 09:00 to 01-06 00:00"},
		{"a day that is another in UTC", "Mon 00:00-01:00 Pacific/Auckland", "01-04 00:00", "01-04 11:00 to 01-04 12:00"},
		{"the first of several", office + ",\n Sat 10:00-12:00 UTC,", "01-09 19:00", "01-10 10:00 to 01-10 12:00"},
		{"one that comes once", "2026-01-05T08:00:00+01:00/2026-01-20T18:00:00Z", "01-06 00:00", "01-05 07:00 to 01-20 18:00"},
		{"one that has passed", "2026-01-01T08:00:00Z/2026-01-02T18:00:00Z, " + office, "01-05 06:59", "01-05 07:00 to 01-05 18:00"},
		{"one that has passed, as the last", office + ", 2026-01-01T08:00:00Z/2026-01-02T18:00:00Z", "01-05 06:59", "01-05 07:00 to 01-05 18:00"},
		{"a short night", "Sat 22:00-06:00" + berlin, "03-28 00:00", "03-28 21:00 to 03-29 04:00"},
		{"a long night", "Sat 22:00-06:00" + berlin, "10-24 00:00", "10-24 20:00 to 10-25 05:00"},
		{"within the hour that is skipped", "Sun 02:15-02:45" + berlin, "03-28 00:00", "03-29 00:15 to 03-29 01:45"},
		{"within the hour that is repeated", "Sun 02:15-02:45" + berlin, "10-25 01:00", "10-25 00:15 to 10-25 01:45"},
		{"skipped, west of Greenwich", "Sun 02:30-04:00" + newYork, "03-08 00:00", "03-08 06:30 to 03-08 08:00"},
		{"repeated, west of Greenwich", "Sun 00:00-01:30" + newYork, "11-01 05:45", "11-01 04:00 to 11-01 06:30"},
	} {
		const layout = "01-02 15:04"
		now, err := time.Parse("2006 "+layout, "2026 "+c.now)
		p := Parse(map[string]string{Awake: c.schedule})
		if err != nil || len(p.Errors) > 0 {
			t.Fatal(err, p.Errors)
		}
		w := p.Awake.Next(now)
		if got := fmt.Sprint(w.Opens.UTC().Format(layout), " to ", w.Closes.UTC().Format(layout)); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}
