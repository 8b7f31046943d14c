package lifecycle

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/internal/report"
)

func TestANewNodeNeedNotWatchForAWholePeriod(t *testing.T) {
	// The fields are how many minutes ago it was made, first reported, and began its quiet.
	type node struct {
		made, reported, quiet time.Duration
		used                  bool
	}
	const tooShort = "node n%d has watched it for less than 10m0s"
	old, now := node{900, 900, 20, true}, time.Now()
	s := &service{Service: &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}}, policy: &annotation.Policy{IdleAfter: 10 * time.Minute}}
	for name, c := range map[string]struct {
		nodes []node
		want  string
	}{
		"a new node":                {[]node{old, {3, 2, 2, false}}, "<nil>"},
		"one that has used it":      {[]node{old, {3, 2, 2, true}}, "used on node n1 within 10m0s"},
		"one whose agent restarted": {[]node{old, {3, 2, 1, false}}, fmt.Sprintf(tooShort, 1)},
		"one that ran kube-proxy":   {[]node{old, {900, 2, 2, false}}, fmt.Sprintf(tooShort, 1)},
		"only new nodes":            {[]node{{3, 2, 2, false}, {3, 2, 2, false}}, fmt.Sprintf(tooShort, 0)},
	} {
		f := Fleet{reports: map[string]*NodeReport{}}
		for i, n := range c.nodes {
			meta := metav1.ObjectMeta{Name: fmt.Sprint("n", i), CreationTimestamp: metav1.NewTime(now.Add(-n.made * time.Minute))}
			f.nodes = append(f.nodes, &corev1.Node{ObjectMeta: meta})
			f.reports[meta.Name] = &NodeReport{at: now, first: now.Add(-n.reported * time.Minute), Report: report.Report{
				Interval: 10_000, Services: map[string]report.Service{"shop/web": {Quiet: report.MillisOf(n.quiet * time.Minute), Used: n.used}},
			}}
		}
		if got := fmt.Sprint(f.inUse(s, now)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
