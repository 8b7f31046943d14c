package agent

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"
)

type zpageReply struct {
	APIVersion, Kind string
	Flags            map[string]string
	UptimeSeconds    int
	Paths            []string
}

func askForJSON(t *testing.T, page http.Handler) (reply zpageReply) {
	t.Helper()
	request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil)
	request.Header.Set("Accept", "application/json;v=v1beta1;g=config.k8s.io")
	response := httptest.NewRecorder()
	page.ServeHTTP(response, request)
	if err := json.Unmarshal(response.Body.Bytes(), &reply); err != nil {
		t.Fatal(err, response.Body)
	}
	return reply
}

func TestZPagesAsJSON(t *testing.T) {
	const hostile = `a"<b>`
	flags := askForJSON(t, flagz(map[string]string{"hostname-override": hostile}))
	if flags.APIVersion != "config.k8s.io/v1beta1" || flags.Kind != "Flagz" || flags.Flags["hostname-override"] != hostile {
		t.Errorf("/flagz is %+v", flags)
	}
	status := askForJSON(t, statusz(time.Now().Add(-time.Hour), []string{"/metrics"}))
	if status.Kind != "Statusz" || status.UptimeSeconds < 3600 || !slices.Equal(status.Paths, []string{"/metrics"}) {
		t.Errorf("/statusz is %+v", status)
	}
}
