package annotation

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // the image has no zone files

	"k8s.io/utils/lru"
)

// This file reads a Schedule.

const (
	dash        = `\s*(?:-|\.\.|\bto\b|\buntil\b)\s*`
	clockTime   = `(\d\d?)(?:[:.](\d\d))?\s*([ap]m)?`
	rfc3339     = `(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d))`
	endOfWindow = `\s*(?:$|[,;\n])`
	wantWindows = "want windows such as Mon-Fri 08:00-19:00 Europe/Berlin or 2027-03-01T08:00:00Z/2027-03-02T18:00:00Z, with commas between them"
)

var (
	// Each form matches the first window of a text. The commas in Sat,Sun do not end one.
	weeklyForm = regexp.MustCompile(`(?i)^([a-z][a-z\s,./&-]*?):?\s*` + clockTime + dash + clockTime + `(?:\s+([a-z][\w/+:-]*))?` + endOfWindow)
	onceForm   = regexp.MustCompile(`(?i)^` + rfc3339 + `(?:\s*/\s*|` + dash + `)` + rfc3339 + endOfWindow)

	plainText    = strings.NewReplacer("–", "-", "—", "-", "\u00a0", " ", `"`, "", "'", "")
	betweenDays  = regexp.MustCompile(`[\s,/&]+(?:and\s+)?`)
	betweenEnds  = regexp.MustCompile(dash)
	wordsForDays = strings.NewReplacer("weekdays", "mon-fri", "weekends", "sat-sun", "weekend", "sat-sun", "every day", "mon-sun", "everyday", "mon-sun", "daily", "mon-sun")
)

func parseSchedule(value string) (s Schedule, err error) {
	for rest := plainText.Replace(unbracketed(value)); ; {
		if rest = strings.TrimLeft(rest, ",;- \t\r\n"); rest == "" {
			return s, nil
		}
		if len(s) == MaxListLength {
			return nil, errTooMany
		}
		var w windowRule
		text := rest
		if parts := onceForm.FindStringSubmatch(rest); parts != nil {
			text = parts[0]
			w, err = parseOnce(parts[1], parts[2])
		} else if parts := weeklyForm.FindStringSubmatch(rest); parts != nil {
			text = parts[0]
			w, err = parseWeekly(parts[1], parts[2:5], parts[5:8], parts[8])
		} else {
			err = errors.New("is not days, times and a time zone")
		}
		if err != nil {
			return nil, fmt.Errorf("%.80q %w; %s", strings.TrimRight(text, ",; \r\n"), err, wantWindows)
		}
		s, rest = append(s, w), rest[len(text):]
	}
}

func parseOnce(opens, closes string) (Window, error) {
	moment := func(text string) time.Time {
		at, _ := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(text, " ", "T", 1))) // zero cannot be stored
		return at.UTC()
	}
	w := Window{moment(opens), moment(closes)}
	switch {
	case !CanStore(w.Opens) || !CanStore(w.Closes):
		return w, errors.New("has a date or a time that does not exist, or is before 1971")
	case !w.Opens.Before(w.Closes):
		return w, errors.New("does not close after it opens")
	}
	return w, nil
}

// parseWeekly takes each time as its hours, its minutes, and am or pm.
func parseWeekly(days string, opens, closes []string, zone string) (w weekly, err error) {
	if w.days, err = parseDays(days); err != nil {
		return w, err
	}
	w.opens, w.closes = timeOfDay(opens), timeOfDay(closes)
	closesAtBareHour := closes[1] == "" && closes[2] == ""
	switch {
	case w.opens < 0 || w.closes < 0 || w.opens >= day || w.closes > day:
		return w, errors.New("has a time that no clock shows")
	case (opens[2] == "") != (closes[2] == ""):
		return w, errors.New("has am or pm on only one of its times")
	case w.closes == w.opens:
		return w, errors.New("closes as it opens, and a whole day is 00:00-24:00")
	case w.closes < w.opens && w.opens <= day/2 && closesAtBareHour:
		return w, fmt.Errorf("may close at %02d:00 or, on the next day, at %02d:00", int(w.closes.Hours())+12, int(w.closes.Hours()))
	case w.closes < w.opens:
		w.closes += day
	}
	if zone == "" {
		return w, errors.New("has no time zone")
	}
	if w.zone = zoneNamed(zone); w.zone == nil {
		return w, errors.New("has an unknown time zone")
	}
	return w, nil
}

func parseDays(text string) (days [7]bool, err error) {
	text = betweenEnds.ReplaceAllString(wordsForDays.Replace(strings.ToLower(text)), "-")
	for _, item := range betweenDays.Split(strings.Trim(text, ", \t\r\n"), -1) {
		from, to, isRange := strings.Cut(item, "-")
		first, last := dayNamed(from), dayNamed(to)
		if !isRange {
			last = first
		}
		if first < 0 || last < 0 {
			return days, errors.New("has an unknown day")
		}
		for i := range (last-first+7)%7 + 1 {
			days[(first+i)%7] = true
		}
	}
	return days, nil
}

// dayNamed takes a day's name, or at least its first two letters. It returns -1 for anything else.
func dayNamed(name string) time.Weekday {
	name = strings.TrimSuffix(name, ".")
	for d := time.Sunday; d <= time.Saturday; d++ {
		if len(name) >= 2 && strings.HasPrefix(strings.ToLower(d.String())+"s", name) {
			return d
		}
	}
	return -1
}

// timeOfDay returns -1 for minutes, or an hour with am or pm, that no clock shows.
func timeOfDay(parts []string) time.Duration {
	hours, _ := strconv.Atoi(parts[0]) // both are digits, and no minutes are 0
	minutes, _ := strconv.Atoi(parts[1])
	half := parts[2]
	if minutes > 59 || half != "" && (hours < 1 || hours > 12) {
		return -1
	}
	if is(half, "am") {
		hours %= 12
	} else if is(half, "pm") {
		hours = hours%12 + 12
	}
	return time.Duration(hours)*time.Hour + time.Duration(minutes)*time.Minute
}

// zones spares reading a zone's file for each decision.
var zones = lru.New(256)

// zoneNamed returns nil if there is none.
func zoneNamed(name string) *time.Location {
	if zone, known := zones.Get(name); known {
		return zone.(*time.Location)
	}
	for _, spelling := range []string{name, usualSpelling(name), strings.ToUpper(name)} {
		// Local would be one zone for the controller, and another for the command line.
		if zone, err := time.LoadLocation(spelling); err == nil && zone != time.Local {
			zones.Add(name, zone)
			return zone
		}
	}
	return nil
}

var (
	wordOfZone = regexp.MustCompile(`[a-z]+`)
	// irregularWords are those of the zones' names that do not simply begin with a capital.
	irregularWords = strings.Fields("au es of ACT GB GMT IN LHI NSW UCT US UTC BajaNorte BajaSur ComodRivadavia DeNoronha DumontDUrville EasterIsland McMurdo")
)

// usualSpelling makes up for the time package, which cannot list the zones.
func usualSpelling(name string) string {
	return wordOfZone.ReplaceAllStringFunc(strings.ToLower(name), func(word string) string {
		if i := slices.IndexFunc(irregularWords, func(irregular string) bool { return is(word, irregular) }); i >= 0 {
			return irregularWords[i]
		}
		return strings.ToUpper(word[:1]) + word[1:]
	})
}
