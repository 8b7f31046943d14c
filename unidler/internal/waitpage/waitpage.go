// Package waitpage makes the page that a browser gets while an application starts. Anyone may see it, so it
// must not be given any text of the cluster's or of the request's.
package waitpage

import (
	_ "embed"
	"fmt"
	"math"
	"os"
	"strconv"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
)

const (
	// Period is how often the page comes again: it shows for a second, and its next load is held for one.
	Period = 2 * time.Second
	// ScriptlessPeriod is for a browser that does not run the page's script. It is longer, so as not to cut short
	// a load that the script has begun.
	ScriptlessPeriod = 8 * time.Second
	// assumedWake moves the bar for an application that has never woken.
	assumedWake = 30 * time.Second
)

// The page has only words and numbers of our own, so it needs no escaping. html/template would keep the linker from
// dropping unused methods, which makes the whole program half as large again.
var (
	//go:embed page.html
	frame string
	//go:embed starting.html
	startingBody string
	//go:embed failed.html
	failedBody string
)

// Progress is all that the page tells.
type Progress struct {
	Stage  plainhttp.Stage
	Failed bool
	Waited time.Duration
	// Usual is 0 if it is not known.
	Usual time.Duration
}

// Render returns the page. Unless the wake has failed, it loads itself again.
func Render(p Progress) []byte {
	blanks := map[string]string{"title": "Starting", "waited": inWords(p.Waited)}
	fill := func(text string) string { return os.Expand(text, func(name string) string { return blanks[name] }) }
	blanks[stepOf(p.Stage)] = ` aria-current="step"`
	expected := assumedWake
	if p.Usual > 0 {
		expected = p.Usual
		blanks["usual"] = "This usually takes about " + inWords(p.Usual) + ".<br>"
	}
	blanks["from"] = strconv.Itoa(percent(p.Waited, expected))
	blanks["to"] = strconv.Itoa(percent(p.Waited+Period, expected))
	blanks["body"] = fill(startingBody)
	if p.Failed {
		blanks["title"] = "Could not start"
		blanks["body"] = failedBody
	}
	return []byte(fill(frame))
}

// stepOf returns the blank that marks a stage as the present one.
func stepOf(stage plainhttp.Stage) string {
	switch stage {
	case plainhttp.Asleep:
		return "waking"
	case plainhttp.Warming:
		return "warming"
	default:
		return "starting"
	}
}

// percent is 85 at the expected time, and then slows down so as never to be full.
func percent(waited, expected time.Duration) int {
	share := waited.Seconds() / expected.Seconds()
	if share <= 1 {
		return int(85 * share)
	}
	return int(98 - 13/share)
}

func inWords(d time.Duration) string {
	switch seconds := math.Round(d.Seconds()); {
	case seconds <= 1:
		return "a second"
	case seconds < 100:
		return fmt.Sprint(seconds, " seconds")
	}
	return fmt.Sprint(math.Round(d.Minutes()), " minutes")
}
