package annotation

import (
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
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

// browsers has the words that the usual browsers send.
const browsers = "mozilla/5.0 (windows nt 10.0; win64; x64) (macintosh; intel mac os x) (x11; ubuntu; linux x86_64) (android; iphone; ipad; cpu iphone os) " +
	"(compatible) applewebkit (khtml, like gecko) version chrome mobile safari firefox edg"

func parseProbeAgents(value string) ([]string, error) {
	if len(value) > maxAgentsLength {
		return nil, fmt.Errorf("want at most %d characters", maxAgentsLength)
	}
	return phrases(value, func(text string) (string, error) {
		if strings.Trim(text, "*") == "" {
			return "", errors.New("a wildcard alone would take every client for a probe; want a name such as UptimeRobot")
		}
		if plainhttp.IsAgentName(text) && plainhttp.IsAgent(browsers, text) {
			return "", fmt.Errorf("browsers have %.80q in their User-Agent too; want a name such as UptimeRobot", text)
		}
		return text, nil
	})
}
