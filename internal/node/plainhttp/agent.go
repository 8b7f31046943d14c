package plainhttp

import (
	"slices"
	"strings"
	"unicode"
)

// IsAgentName tells a plain name from a pattern.
func IsAgentName(text string) bool {
	return !strings.ContainsAny(text, "*/") && strings.ContainsFunc(text, unicode.IsLetter)
}

// IsAgent reports whether a User-Agent has one of some names among its words, or fits one of some patterns as a whole.
// In a pattern, * stands for any text. Letter case does not matter.
func IsAgent(header string, namesOrPatterns ...string) bool {
	if len(namesOrPatterns) == 0 {
		return false
	}
	header = strings.ToLower(header)
	headersWords := words(header)
	return slices.ContainsFunc(namesOrPatterns, func(text string) bool {
		if text = strings.ToLower(text); IsAgentName(text) {
			return strings.Contains(headersWords, words(text))
		}
		return fits(text, header)
	})
}

// words has one space before and after each word, so that Uptime Kuma is found in Uptime-Kuma/2.
func words(text string) string {
	return " " + strings.Join(strings.FieldsFunc(text, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }), " ") + " "
}

// fits takes time in proportion to its text, which a regular expression with many stars does not.
func fits(pattern, text string) bool {
	part, pattern, starred := strings.Cut(pattern, "*")
	text, found := strings.CutPrefix(text, part)
	if !starred {
		return found && text == ""
	}
	for found {
		part, pattern, starred = strings.Cut(pattern, "*")
		if !starred {
			return strings.HasSuffix(text, part)
		}
		_, text, found = strings.Cut(text, part)
	}
	return false
}
