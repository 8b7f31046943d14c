package usage

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

func TestWhenTheUseOfAUnitIsBelieved(t *testing.T) {
	job, visitor := netip.MustParseAddr("10.244.1.1"), netip.MustParseAddr("10.244.1.2")
	// Scans are five seconds apart. A letter stands for a client, the Job's pod being listed, or the Service settling.
	for name, c := range map[string]struct {
		scans []string
		want  string
	}{
		"a visitor, in a while":                {[]string{"v", "", "", ""}, "[-1 -1 0 0]"},
		"and then at once":                     {[]string{"v", "", "v", "v"}, "[-1 -1 10 15]"},
		"or as soon as it settles":             {[]string{"v", "s"}, "[-1 0]"},
		"not a Job's pod that is listed late":  {[]string{"j", "l", "", "s"}, "[-1 -1 -1 -1]"},
		"a visitor, though it came with a Job": {[]string{"jv", "l", ""}, "[-1 -1 0]"},
	} {
		s := &service{quietSince: time.Unix(-1, 0)}
		var lastUses []int64
		for i, letters := range c.scans {
			p := &plan.Plan{Sleep: &plan.Sleep{Watch: watched.Service{Together: true}}}
			sc := &scan{used: map[*plan.Plan]netip.Addr{}, clients: map[*plan.Plan][]netip.Addr{}}
			for _, letter := range letters {
				switch letter {
				case 'l':
					p.Sleep.Watch.IgnoredSources = []netip.Prefix{netip.PrefixFrom(job, 32)}
				case 's':
					p.Sleep.Watch.SettlingVersion = "1"
				default:
					sc.used[p] = map[rune]netip.Addr{'j': job, 'v': visitor}[letter]
					sc.clients[p] = append(sc.clients[p], sc.used[p])
				}
			}
			s.noteUse(sc, p, time.Unix(int64(5*i), 0))
			lastUses = append(lastUses, s.quietSince.Unix())
		}
		if got := fmt.Sprint(lastUses); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
