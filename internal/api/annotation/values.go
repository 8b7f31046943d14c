package annotation

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/xhit/go-str2duration/v2"
	humanize "k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/validation"
)

// This file reads the kinds of value that several annotations have, as people type them.

// trim removes what is around a value: spaces, invisible characters, and quotes that a shell or a template has left in.
func trim(value string) string {
	return strings.TrimFunc(value, func(r rune) bool { return unicode.In(r, unicode.White_Space, unicode.Cf, unicode.Quotation_Mark) })
}

// is compares a value with some keywords, in any letter case.
func is(value string, keywords ...string) bool {
	return slices.ContainsFunc(keywords, func(keyword string) bool { return strings.EqualFold(value, keyword) })
}

var (
	bareNumber = regexp.MustCompile(`^[1-9]\d{0,8}$`)
	// betweenUnits does not match the comma in 1,5h.
	betweenUnits = regexp.MustCompile(`([a-z])(?:,\s*|\s+)(?:and\s+)?`)
	beforeUnit   = regexp.MustCompile(`([\d.]) (\pL)`)
	word         = regexp.MustCompile(`[a-z]+`)
)

// unitWords has the symbol for which each stands, also in the plural.
var unitWords = map[string]string{
	"week": "w", "wk": "w", "day": "d", "hour": "h", "hr": "h", "minute": "m", "min": "m", "second": "s", "sec": "s",
	"millisecond": "ms", "milli": "ms",
}

// ParseDuration reads one such as 10m, 7d or 1 hour 30 minutes.
func ParseDuration(value string) (time.Duration, error) {
	if bareNumber.MatchString(value) {
		return 0, fmt.Errorf("it has no unit; want %[1]ss for seconds, %[1]sm for minutes or %[1]sh for hours", value)
	}
	short := strings.ToLower(strings.Join(strings.Fields(value), " "))
	short = betweenUnits.ReplaceAllString(short, "$1")
	short = beforeUnit.ReplaceAllString(short, "$1$2")
	short = word.ReplaceAllStringFunc(short, func(unit string) string { return cmp.Or(unitWords[strings.TrimSuffix(unit, "s")], unit) })
	d, err := str2duration.ParseDuration(short)
	if err != nil {
		return 0, errors.New("want a duration such as 90s, 10m, 2 hours or 7d")
	}
	return d, nil
}

func duration(into *time.Duration, value string, least, most time.Duration) error {
	d, err := ParseDuration(value)
	if err != nil {
		return err
	}
	if d < least || d > most {
		return fmt.Errorf("want a duration from %s to %s", humanize.HumanDuration(least), humanize.HumanDuration(most))
	}
	*into = d
	return nil
}

func boolean(value string, otherwise bool) (bool, error) {
	switch {
	case is(value, "true", "yes", "y", "on", "1", "enabled", "enable"):
		return true, nil
	case is(value, "false", "no", "n", "off", "0", "disabled", "disable"):
		return false, nil
	}
	return otherwise, errors.New(`want "true" or "false"`)
}

func isLabel(text string) bool { return len(validation.IsDNS1123Label(text)) == 0 }

var betweenItems = strings.NewReplacer(",", " ", "; ", " ")

// list reads items that have no space in them. Commas or spaces part them, and so a YAML list reads too. A
// path can have a semicolon, so only one before a space parts items.
func list[T any](value string, parse func(string) (T, error)) ([]T, error) {
	return listOf(strings.Fields(betweenItems.Replace(unbracketed(value))), parse)
}

// phrases reads items that only commas or the ends of lines can part.
func phrases[T any](value string, parse func(string) (T, error)) ([]T, error) {
	return listOf(strings.FieldsFunc(unbracketed(value), func(r rune) bool { return r == ',' || r == '\n' }), parse)
}

func unbracketed(value string) string {
	if strings.HasPrefix(value, "[") && strings.HasSuffix(value, "]") {
		return value[1 : len(value)-1]
	}
	return value
}

var errTooMany = fmt.Errorf("want at most %d items", MaxListLength)

func listOf[T any](texts []string, parse func(string) (T, error)) (items []T, err error) {
	for _, text := range texts {
		if text = trim(strings.TrimPrefix(strings.TrimSpace(text)+" ", "- ")); text == "" {
			continue
		}
		if len(items) == MaxListLength {
			return nil, errTooMany
		}
		item, err := parse(text)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}
