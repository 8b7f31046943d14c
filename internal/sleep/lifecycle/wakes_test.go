package lifecycle

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
)

var visitor = netip.MustParseAddr("10.244.2.7")

// visit wakes web, and leaves it awake for a minute.
func (b *bench) visit(connection record.Connection) *bench {
	b.calls = []Call{{Service: "web", Connection: connection}}
	return b.after(0).podsFollow().after(time.Minute)
}

func (b *bench) wakerIs(pod string, searches int) {
	b.t.Helper()
	if got := b.records["web"].Status.LastWake.Pod; got != pod || b.podSearches != searches {
		b.t.Errorf("the waker is %q after %d searches, want %q after %d", got, b.podSearches, pod, searches)
	}
}

func TestWhoWokeIt(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"the last ten wakes outlast their controller": func(b *bench) {
			for i := range 12 {
				b.after(time.Hour).podsFollow().visit(record.Connection{Client: visitor, Pod: "edge/traefik", Port: fmt.Sprint(i, "/tcp")}).restart()
			}
			status := b.after(0).records["web"].Status
			ports := status.LastWake.Port
			for _, wake := range status.EarlierWakes {
				ports += " " + wake.Port
				if wake.Client != visitor || wake.Service != "web" || wake.SleepCause != "it was unused for 10m0s" || !wake.IdledAt.Before(wake.At) {
					b.t.Errorf("%+v", wake)
				}
			}
			if ports != "11/tcp 10/tcp 9/tcp 8/tcp 7/tcp 6/tcp 5/tcp 4/tcp 3/tcp 2/tcp" {
				b.t.Errorf("the wakes are %s", ports)
			}
			b.wakerIs("edge/traefik", 0)
		},
		"a window and a command are told apart": func(b *bench) {
			b.annotate("web", "awake=Thu 08:00-09:00 UTC")
			b.used["web"] = true
			b.idle().podsFollow().runTo(1, 1, 8, 0).podsFollow().runTo(1, 1, 10, 0).idle().podsFollow().wakeByHand("web")
			status := b.podsFollow().after(time.Minute).records["web"].Status
			got := fmt.Sprintf("%s, after %s; %.18s", status.LastWake.Cause, status.LastWake.SleepCause, status.EarlierWakes[0].Cause)
			if got != "it was asked to wake, after it was asked to sleep; its window is open" {
				b.t.Error(got)
			}
		},
		"a sleep that is called off is not kept": func(b *bench) {
			b.settling()
			b.used["web"] = true
			b.after(time.Minute).used["web"], b.behind = false, false
			if earlier := b.after(time.Hour).podsFollow().visit(record.Connection{}).records["web"].Status.EarlierWakes; len(earlier) > 0 {
				b.t.Errorf("%+v", earlier)
			}
		},
		"a pod of the same namespace is looked for": func(b *bench) {
			b.clients = map[netip.Addr]string{visitor: "shop/report-x"}
			b.asleep()
			b.visit(record.Connection{Client: visitor}).wakerIs("shop/report-x", 1)
		},
		"one of another namespace is named only once a node has reported it": func(b *bench) {
			b.clients = map[netip.Addr]string{visitor: "bank/ledger"}
			b.asleep()
			b.visit(record.Connection{Client: visitor}).wakerIs("", 1)
			b.nodes["node1"].callers = map[string]netip.Addr{"shop/web": visitor}
			b.after(time.Minute).wakerIs("bank/ledger", 2)
		},
		"an address of no pod costs two searches at most": func(b *bench) {
			b.asleep()
			b.visit(record.Connection{Client: visitor})
			b.nodes["node1"].callers = map[string]netip.Addr{"shop/web": visitor}
			b.after(9*time.Minute).wakerIs("", 2)
		},
	})
}

func TestWhereEachSettingComesFrom(t *testing.T) {
	b := newBench(t).asUnit()
	b.annotateNamespace("hold-timeout=1m", "release=ready")
	b.annotate("api", "idle-after=1h", "release=ready", "balance=random")
	b.annotate("web", "release=ready")
	const want = "[{cronjobs suspend cronjob/cron and 1 more} {hold-timeout 1m the Namespace} {idle-after 10m the Namespace} {idle-after 1h Service api} " +
		"{release ready Service api and 1 more} {together true the Namespace}]"
	if got := fmt.Sprint(b.after(time.Minute).records[annotation.UnitName].Status.Settings); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	b = newBench(t)
	b.annotate("web", "idle-after=", "hold=", "observe=true")
	if got := fmt.Sprint(b.after(time.Minute).records["web"].Status.Settings); got != "[{idle-after 10m0s the default} {observe true Service web}]" {
		t.Error(got)
	}
}
