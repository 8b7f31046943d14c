package healthcheck

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/wakeproxy/wakeproxy/rules"
)

var committed = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)

func answer(handler http.Handler, path string) *httptest.ResponseRecorder {
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, path, nil))
	return recorder
}

func TestEachPathJudgesItsOwnThing(t *testing.T) {
	for name, test := range map[string]struct {
		state                  Proxy
		healthz, livez, readyz int
	}{
		"well":                    {Proxy{Updated: committed, Live: true, NodeEligible: true}, 200, 200, 200},
		"before the first commit": {Proxy{Live: true, NodeEligible: true}, 200, 200, 503},
		"stuck":                   {Proxy{Updated: committed, NodeEligible: true}, 503, 503, 200},
		"on a node that leaves":   {Proxy{Updated: committed, Live: true}, 503, 200, 200},
	} {
		handler := Handler(func() Proxy { return test.state }, nil)
		for path, want := range map[string]int{"/healthz": test.healthz, "/livez": test.livez, "/readyz": test.readyz, "/other": 404} {
			if got := answer(handler, path).Code; got != want {
				t.Errorf("%s: %s gave %d, want %d", name, path, got, want)
			}
		}
	}
}

func TestTheBodyAndTheCounts(t *testing.T) {
	registry := prometheus.NewRegistry()
	handler := Handler(func() Proxy { return Proxy{Updated: committed, Live: true, Families: []rules.Family{rules.IPv6}} }, registry)
	const status = `"healthy":true,"status":{"IPv6":{"lastUpdated":"2026-01-02T03:04:05Z","healthy":true}}}`
	for path, want := range map[string]string{
		"/healthz": `{"lastUpdated":"2026-01-02T03:04:05Z","nodeEligible":false,` + status,
		"/livez":   `{"lastUpdated":"2026-01-02T03:04:05Z",` + status,
	} {
		if got := regexp.MustCompile(`"currentTime":"[^"]+",`).ReplaceAllString(answer(handler, path).Body.String(), ""); got != want {
			t.Errorf("%s:\ngot  %s\nwant %s", path, got, want)
		}
	}
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var got string
	for _, family := range families {
		for _, m := range family.GetMetric() {
			got += fmt.Sprintln(family.GetName(), m.GetLabel()[0].GetValue(), m.GetCounter().GetValue())
		}
	}
	if want := "kubeproxy_proxy_healthz_total 503 1\nkubeproxy_proxy_livez_total 200 1\n"; got != want {
		t.Errorf("the counts are\n%swant\n%s", got, want)
	}
}
