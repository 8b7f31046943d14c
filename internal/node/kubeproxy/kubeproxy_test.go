package kubeproxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

func relationFor(settings plan.Settings, inCluster bool) Relation {
	return New(Agent{Config: &config.Config{Settings: settings}, InCluster: inCluster, Registerer: prometheus.NewRegistry()})
}

func TestOnlyAnAgentThatServesTheWholeClusterRemovesKubeProxysRules(t *testing.T) {
	for name, c := range map[string]struct{ got, want Relation }{
		"in its place":   {relationFor(plan.Settings{}, true), &takeover{}},
		"beside it":      {relationFor(plan.Settings{BesideKubeProxy: true}, true), &beside{}},
		"under its name": {relationFor(plan.Settings{ProxyName: "wakeproxy"}, true), &apart{}},
		"from manifests": {relationFor(plan.Settings{}, false), &apart{}},
	} {
		if got, want := fmt.Sprintf("%T", c.got), fmt.Sprintf("%T", c.want); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

func TestWhichKubeProxyIsAnObstacle(t *testing.T) {
	for _, c := range []struct {
		facts facts
		want  string
	}{
		{facts{mode: config.NFTables}, ""},
		{facts{mode: config.IPTables}, ""},
		{facts{}, "kube-proxy's rules were not found"},
		{facts{mode: config.IPVS, ipvsLink: true}, "IPVS mode"},
		{facts{mode: config.IPTables, ipvsLink: true}, "IPVS mode"},
		{facts{mode: config.NFTables, refusesEarly: true}, "before 1.34"},
		{facts{mode: config.NFTables, otherTable: true}, "--proxy-mode=nftables"},
	} {
		if got := c.facts.obstacle(); !strings.Contains(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%+v: got %q, want %q", c.facts, got, c.want)
		}
	}
}

func TestKubeProxyMustServeEachFamilyThatItGetsBack(t *testing.T) {
	onlyIPv4 := facts{mode: config.NFTables, families: []rules.Family{rules.IPv4}}
	for _, c := range []struct {
		facts facts
		ours  []rules.Family
		want  bool
	}{
		{onlyIPv4, nil, true},
		{onlyIPv4, []rules.Family{rules.IPv4}, true},
		{onlyIPv4, rules.Families[:], false},
		{facts{}, nil, false},
	} {
		if got := c.facts.covers(c.ours); got != c.want {
			t.Errorf("%+v covers %v: got %v", c.facts, c.ours, got)
		}
	}
}

func TestKubeProxyGetsTimeToLearnOfAWake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		relation := relationFor(plan.Settings{BesideKubeProxy: true}, true)
		check := func(want time.Duration) {
			t.Helper()
			if got := max(0, relation.CatchUpTime()); got != want {
				t.Errorf("got %v, want %v", got, want)
			}
		}
		relation.Committed(plan.Commit{Changes: []plan.Change{{New: &plan.Plan{LeftToKubeProxy: true}}}})
		check(0)
		relation.Committed(plan.Commit{Changes: []plan.Change{{New: &plan.Plan{}}}})
		time.Sleep(time.Second)
		check(MaxCatchUpTime - time.Second)
		time.Sleep(MaxCatchUpTime)
		check(0)
	})
}

func TestARemovalThatFailsIsTriedEverLessOften(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pauses []time.Duration
		last := time.Now()
		removePatiently(t.Context(), []removal{{"rules", func(context.Context) (bool, error) {
			pauses = append(pauses, time.Since(last))
			last = time.Now()
			if len(pauses) < 15 {
				return false, errors.New("busy")
			}
			return true, nil
		}}})
		if len(pauses) != 15 || pauses[1] != 250*time.Millisecond || !slices.IsSorted(pauses) || pauses[14] != 5*time.Minute {
			t.Errorf("the pauses were %v", pauses)
		}
	})
}

func TestWhenKubeProxyHasNoBacklog(t *testing.T) {
	series := func(name, family string, at int) string {
		return fmt.Sprintf("kubeproxy_sync_proxy_rules_last_%s_seconds{ip_family=%q} %d\n", name, family, at)
	}
	const types = "# TYPE kubeproxy_sync_proxy_rules_last_timestamp_seconds gauge\n# TYPE kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds gauge\n"
	four := types + series("timestamp", "IPv4", 20) + series("queued_timestamp", "IPv4", 19)
	for page, want := range map[string]bool{
		four: true,
		four + series("timestamp", "IPv6", 10) + series("queued_timestamp", "IPv6", 9):  true,
		four + series("timestamp", "IPv6", 10) + series("queued_timestamp", "IPv6", 11): false,
		"go_goroutines 7\n": false,
		"<html>":            false,
	} {
		if showsNoBacklog([]byte(page)) != want {
			t.Errorf("want %v for:\n%s", want, page)
		}
	}
}
