package waitpage

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
)

func TestWhatThePageSays(t *testing.T) {
	for _, c := range []struct {
		progress   Progress
		has, lacks string
	}{
		{Progress{Stage: plainhttp.Asleep, Waited: time.Second}, `"step">Waking<.*It has been a second.*reload`, "usually"},
		{Progress{Stage: plainhttp.Starting, Waited: 5 * time.Second, Usual: 10 * time.Second}, `width: 59%.*width: 42%.*"step">Starting<.*about 10 seconds`, "could not"},
		{Progress{Stage: plainhttp.Warming, Waited: time.Hour, Usual: 2 * time.Minute}, `width: 97%.*"step">Getting ready<.*about 2 minutes`, "could not"},
		{Progress{Failed: true}, "could not start.*Try again", "reload"},
	} {
		page := string(Render(c.progress))
		if !regexp.MustCompile("(?s)"+c.has).MatchString(page) || strings.Contains(page, c.lacks) || strings.Contains(page, "//") || len(page) > 4<<10 {
			t.Errorf("%+v:\n%s", c.progress, page)
		}
	}
}
