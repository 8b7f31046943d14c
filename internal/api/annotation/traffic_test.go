package annotation

import (
	"fmt"
	"strings"
	"testing"
)

func TestTrafficAnnotationsHaveNothingToDoWithSleep(t *testing.T) {
	for _, value := range []string{"round-robin", "true", "nonsense"} {
		annotations := map[string]string{Balance: value, ResetConnections: value, Weight: value}
		if Any(annotations) || Parse(annotations) != Default {
			t.Errorf("%q: the controller would look at the Service", value)
		}
		annotations[IdleAfter] = "10m"
		if p := Parse(annotations); p.IdleAfter == 0 || len(p.Errors) > 0 || Unknown(annotations, nil) != nil {
			t.Errorf("%q: the Service would not sleep: %v, %v", value, p.Errors, Unknown(annotations, nil))
		}
	}
}

func TestATrafficAnnotationThatIsMisspeltOrMisplaced(t *testing.T) {
	for want, got := range map[string]string{
		"did you mean wakeproxy.io/balance?":   fmt.Sprint(Unknown(map[string]string{prefix + "ballance": "random"}, nil)),
		"belongs on a Service, and not on":     fmt.Sprint(ParseWith(nil, Defaults{Balance: "random"}).Errors),
		`has the value "sure": want "true" or`: fmt.Sprint(ParseTraffic(map[string]string{ResetConnections: "sure"}).Errors),
	} {
		if !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
