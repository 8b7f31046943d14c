package annotation

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
)

func parseProbePath(text string) (string, error) {
	u, err := url.ParseRequestURI(text)
	if err != nil || u.EscapedPath() != text || !strings.HasPrefix(text, "/") || strings.Contains(text, "*") {
		return "", fmt.Errorf("%.80q is not a path such as /healthz, with no query and no wildcard", text)
	}
	return text, nil
}

// maxAgentsLength bounds the time that a request takes to match.
const maxAgentsLength = 2048

func parseProbeAgents(value string) ([]string, error) {
	if len(value) > maxAgentsLength {
		return nil, fmt.Errorf("want at most %d characters", maxAgentsLength)
	}
	return list(value, func(text string) (string, error) {
		if strings.Trim(text, "*") == "" {
			return "", errors.New("a wildcard alone would take every client for a probe; want a pattern such as Uptime-Kuma/*")
		}
		return text, nil
	})
}
