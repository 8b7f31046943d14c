package plan

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/rules"
)

func besidePlanner() *Planner {
	return planner(func(s *Settings, _ *rules.Abilities) { s.BesideKubeProxy = true })
}

// expectAddresses takes those that have rules of ours.
func expectAddresses(t *testing.T, p *Planner, after time.Duration, want string) {
	t.Helper()
	p.Plan(start.Add(after))
	var got []rules.Address
	set := p.Rules()
	for _, s := range set.Services {
		for _, port := range s.Ports {
			for _, f := range port.Frontends {
				got = append(got, f.Address)
			}
		}
	}
	if fmt.Sprint(got) != want || p.Empty() != (len(got) == 0) || set.Empty() != p.Empty() {
		t.Errorf("after %v: got %v, empty %v; want %s", after, got, p.Empty(), want)
	}
}

const noAddresses, websAddresses = "[]", "[10.96.0.10:80/tcp 0.0.0.0:30080/tcp 0.0.0.0:32000/tcp]"

func TestRulesGoAheadOfKubeProxysOnlyAroundASleep(t *testing.T) {
	awake := map[string]string{annotation.IdleAfter: "10m"}
	settling := map[string]string{annotation.IdleAfter: "10m", annotation.IdledAt: "2001-09-09T01:46:40Z", annotation.PhaseKey: "settling"}
	sticky := func(s *corev1.Service) { s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }
	for grace, edit := range map[time.Duration]func(*corev1.Service){time.Minute: func(*corev1.Service) {}, 3 * time.Hour: sticky} {
		p := besidePlanner()
		p.Apply(objects(awake, "node2", edit))
		expectAddresses(t, p, 0, noAddresses)
		if plan := p.Plans()[0]; plan.Sleep.Watch.Report != watched.ReportRegularly || len(plan.Serving[0]) != 1 {
			t.Errorf("its use could not be found: %+v", plan)
		}
		p.Apply(objects(settling, "node2", edit))
		expectAddresses(t, p, 0, websAddresses)
		p.Apply(objects(awake, "node2", edit))
		expectAddresses(t, p, time.Hour, websAddresses)
		released := time.Hour + queueingAfterWake
		expectAddresses(t, p, released, websAddresses)
		expectAddresses(t, p, released+grace-time.Second, websAddresses)
		expectAddresses(t, p, released+grace, noAddresses)
	}
}

func TestRulesStayForAsLongAsConnectionsWait(t *testing.T) {
	p := besidePlanner()
	optedIn := map[string]string{annotation.Unidle: "true"}
	p.Apply(objects(optedIn, ""))
	expectAddresses(t, p, 0, websAddresses)
	p.SetWaiters(web, true)
	p.Apply(objects(optedIn, "node2"))
	for _, after := range []time.Duration{0, time.Second, 4 * time.Minute} {
		expectAddresses(t, p, after, websAddresses)
	}
	if plan := p.Plans()[0]; !plan.Ports[0].MayQueue || !plan.BeyondKubeProxy {
		t.Errorf("%+v", plan)
	}
	p.SetWaiters(web, false)
	expectAddresses(t, p, 4*time.Minute, noAddresses)
}

func TestWhatAnEarlierAgentServedGetsTheMinuteAgain(t *testing.T) {
	for inherited, want := range map[string]string{"10.96.0.10": websAddresses, "10.96.0.11": noAddresses} {
		p := planner(func(s *Settings, _ *rules.Abilities) {
			s.BesideKubeProxy = true
			s.Inherited = []netip.Addr{netip.MustParseAddr(inherited)}
			s.InheritedAt = start
		})
		p.Apply(objects(map[string]string{annotation.IdleAfter: "10m"}, "node2"))
		expectAddresses(t, p, 59*time.Second, want)
		expectAddresses(t, p, time.Minute, noAddresses)
		if p.Plans()[0].Ports[0].MayQueue {
			t.Error("the unidler is told of rules that are gone")
		}
	}
}

func TestAnEmptyServiceIsLeftToKubeProxyUnlessItIsHeld(t *testing.T) {
	p := besidePlanner()
	p.Apply(objects(nil, ""))
	expectAddresses(t, p, 0, noAddresses)
	p.Apply(objects(map[string]string{annotation.Unidle: "true", annotation.Paused: "true"}, ""))
	expectAddresses(t, p, 0, noAddresses)
	p.Apply(objects(map[string]string{annotation.Unidle: "true"}, ""))
	expectAddresses(t, p, 0, websAddresses)
}

func TestNewSettingsReachServicesThatWereThere(t *testing.T) {
	p := besidePlanner()
	p.Apply(objects(map[string]string{annotation.Unidle: "true"}, "", func(s *corev1.Service) { s.Spec.ExternalIPs = []string{"198.51.100.1"} }))
	withExternal := "[10.96.0.10:80/tcp 198.51.100.1:80/tcp 0.0.0.0:30080/tcp 0.0.0.0:32000/tcp]"
	expectAddresses(t, p, 0, withExternal)
	s := *p.settings
	s.NoExternalIPs = true
	if p.SetSettings(s) {
		t.Error("the node's rules changed")
	}
	expectAddresses(t, p, 0, websAddresses)
	s.NoExternalIPs = false
	s.MasqueradeBit = 3
	if !p.SetSettings(s) {
		t.Error("the node's rules did not change")
	}
	expectAddresses(t, p, 0, withExternal)
}

func TestKubeProxyGetsItsMinuteAfterAPodThatWasUsedEarlyIsReady(t *testing.T) {
	annotations := map[string]string{annotation.Unidle: "true", annotation.Release: "probe"}
	p := besidePlanner()
	p.Apply(objects(annotations, ""))
	expectAddresses(t, p, 0, websAddresses)
	starting := objects(annotations, "node2")
	pod := &starting.Slices[web].endpoints[0]
	pod.ready = false
	pod.serving = false
	p.Apply(starting)
	expectAddresses(t, p, 0, websAddresses)
	p.SetPassed(web, pod.ip, p.Plans()[0].Sleep.ProbeTargets[0].Addresses)
	expectAddresses(t, p, time.Second, websAddresses)
	expectAddresses(t, p, 90*time.Second, websAddresses)
	p.Apply(objects(annotations, "node2"))
	expectAddresses(t, p, 100*time.Second, websAddresses)
	expectAddresses(t, p, 159*time.Second, websAddresses)
	expectAddresses(t, p, 160*time.Second, noAddresses)
}
