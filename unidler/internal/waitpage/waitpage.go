// Package waitpage makes the page that a browser gets while an application starts. Anyone may see it, so it
// must not be given any text of the cluster's or of the request's.
package waitpage

import (
	"bytes"
	_ "embed"
	"fmt"
	"html/template"
	"math"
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

//go:embed page.html
var source string

var page = template.Must(template.New("page").Parse(source))

// Progress is all that the page tells.
type Progress struct {
	Stage  plainhttp.Stage
	Failed bool
	Waited time.Duration
	// Usual is 0 if it is not known.
	Usual time.Duration
}

type content struct {
	Failed        bool
	Steps         []string
	Step          int
	From, To      int
	Waited, Usual string
}

// Render returns the page. Unless the wake has failed, it loads itself again.
func Render(p Progress) []byte {
	c := content{Failed: p.Failed, Steps: []string{"Waking", "Starting", "Getting ready"}, Step: 1, Waited: inWords(p.Waited)}
	switch p.Stage {
	case plainhttp.Asleep:
		c.Step = 0
	case plainhttp.Warming:
		c.Step = 2
	case plainhttp.Starting, plainhttp.Unavailable:
	}
	expected := assumedWake
	if p.Usual > 0 {
		expected = p.Usual
		c.Usual = inWords(p.Usual)
	}
	c.From = percent(p.Waited, expected)
	c.To = percent(p.Waited+Period, expected)
	var out bytes.Buffer
	_ = page.Execute(&out, c) // a buffer does not fail
	return out.Bytes()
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
