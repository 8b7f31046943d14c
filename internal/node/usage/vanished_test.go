package usage

import (
	"net/netip"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/usage/keepalive"
)

func TestWhichClientsAreCheckedAndWhichHaveVanished(t *testing.T) {
	const day, stalled = 24 * time.Hour, 5 * time.Minute
	for name, c := range map[string]struct {
		from, to netip.AddrPort
		// timeout is the entry's at its last packet. That came before the first scan, unless it is renewed.
		timeout                                time.Duration
		young, renewed, otherUse, ignoreSilent bool
		presence                               keepalive.Presence
		checked, use                           bool
	}{
		"a quiet connection":                     {from: onClient, to: podHere, timeout: day, checked: true, use: true},
		"one that the pod's keep-alives renew":   {from: onClient, to: podHere, timeout: stalled, renewed: true, checked: true, use: true},
		"a young one":                            {from: onClient, to: podHere, timeout: day, young: true, use: true},
		"one beside other use":                   {from: onClient, to: podHere, timeout: day, otherUse: true, use: true},
		"one of the node's own":                  {from: onNode, to: podFarAway, timeout: stalled, use: true},
		"one to another node":                    {from: onClient, to: podFarAway, timeout: day, use: true},
		"that, once it has stalled":              {from: onClient, to: podFarAway, timeout: stalled, checked: true, use: true},
		"a quiet one under ignore-silent":        {from: onClient, to: podHere, timeout: day, ignoreSilent: true, use: true},
		"that, just after a packet":              {from: onClient, to: podHere, timeout: day, ignoreSilent: true, renewed: true, checked: true, use: true},
		"one whose client has answered":          {from: onClient, to: podHere, timeout: stalled, presence: keepalive.Present, use: true},
		"one that is being checked":              {from: onClient, to: podHere, timeout: stalled, presence: keepalive.Checking, use: true},
		"one whose client is silent":             {from: onClient, to: podHere, timeout: stalled, renewed: true, presence: keepalive.Silent},
		"that, if conntrack has heard an answer": {from: onClient, to: podHere, timeout: day, renewed: true, presence: keepalive.Silent, use: true},
	} {
		p, f := twoPods(), direct(c.from, c.to)
		if c.ignoreSilent {
			p.Sleep.Watch.IgnoreSilent = time.Hour
		}
		f.Established, f.Timeout = true, c.timeout
		first := scanAt(0, nil, p)
		first.see(f)
		age := longestTrust
		if c.young {
			age -= time.Second
		}
		if !c.renewed {
			f.Timeout -= age
		}
		s := scanAt(int(age.Seconds()), first.sightings, p)
		s.presence = map[uint32]keepalive.Presence{f.ID: c.presence}
		s.see(f)
		if c.otherUse {
			f.ID++
			s.see(f)
		}
		if checked, use := len(s.clientsToCheck()) > 0, s.used[p].IsValid(); checked != c.checked || use != c.use {
			t.Errorf("%s: checked is %v, and use %v", name, checked, use)
		}
	}
}
