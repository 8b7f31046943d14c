package plainhttp

import (
	"strings"
	"testing"
)

func TestKindsOfRequest(t *testing.T) {
	probes := HealthChecks{Paths: []string{"/healthz"}, Agents: []string{"Uptime-Kuma/*", "*(check.example)", "a*b*b", "exact", "UptimeRobot", "Better Stack", "Mozilla/5.0"}}
	// A bar stands for the end of a line.
	for text, want := range map[string]string{
		"GET /healthz HTTP/1.1|Host: a||":                                        "probe",
		"HEAD /healthz?full=1 HTTP/1.0||":                                        "probe",
		"GET / HTTP/1.1|user-agent: Uptime-Kuma/2.0||":                           "probe",
		"GET / HTTP/1.1|User-Agent: Bot/1 (check.example)||":                     "probe",
		"GET / HTTP/1.1|User-Agent: Bot/1 (checkXexample)||":                     "other",
		"GET / HTTP/1.1|User-Agent: Not Uptime-Kuma/2.0||":                       "other",
		"GET / HTTP/1.1|User-Agent: abxb||":                                      "probe",
		"GET / HTTP/1.1|User-Agent: ab||":                                        "other",
		"GET / HTTP/1.1|User-Agent: exact||":                                     "probe",
		"GET / HTTP/1.1|User-Agent: exactly||":                                   "other",
		"GET /healthz HTTP/1.1\n\nDELETE /x HTTP/1.1||":                          "none",
		"GET / HTTP/1.1|User-Agent: uptime-KUMA/2.0||":                           "probe",
		"GET / HTTP/1.1|User-Agent: Mozilla/5.0+(compatible; uptimerobot/2.0)||": "probe",
		"GET / HTTP/1.1|User-Agent: Better-Stack bot||":                          "probe",
		"GET / HTTP/1.1|User-Agent: Mozilla/5.0||":                               "probe",
		"GET / HTTP/1.1|User-Agent: Mozilla/5.0 (X11; Linux x86_64)||":           "other",
		"GET /healthz/../orders HTTP/1.1||":                                      "other",
		"POST /healthz HTTP/1.1||":                                               "other",
		"GET /healthz HTTP/1.1|Content-Length: 1||":                              "other",
		"GET /healthz HTTP/1.1|Transfer-Encoding: chunked||":                     "other",
		"GET /healthz HTTP/1.1|Upgrade: h2c||":                                   "other",
		"GET / HTTP/1.1|Sec-Fetch-Mode: navigate||":                              "page",
		"GET / HTTP/1.1|Accept: text/html|Upgrade-Insecure-Requests: 1||":        "page",
		"GET / HTTP/1.1|Accept: text/html, image/gif||":                          "other",
		"GET / HTTP/1.1|Accept: text/html|Sec-Fetch-Mode: cors||":                "other",
		"POST / HTTP/1.1|Sec-Fetch-Mode: navigate||":                             "other",
		"":                       "too early",
		"GE":                     "too early",
		"GET /healthz HTTP/1.1|": "too early",
		"PRI * HTTP/2.0||SM||":   "none",
		"\x16\x03\x01":           "none",
		"SSH-2.0-OpenSSH|":       "none",
		"GET /healthz HTTP/1.1|Cookie: " + strings.Repeat("x", MaxHead) + "||": "none",
	} {
		start := []byte(strings.ReplaceAll(text, "|", "\r\n"))
		got := "other"
		switch r, _ := ParseRequest(start); {
		case MayBecomeRequest(start):
			got = "too early"
		case r == nil:
			got = "none"
		case probes.Match(r):
			got = "probe"
		case IsPageLoad(r):
			got = "page"
		}
		if got != want {
			t.Errorf("%.80q is %s, want %s", text, got, want)
		}
	}
}

func TestWhoSpeaksHTTP(t *testing.T) {
	for text, want := range map[string]bool{
		"POST /orders HTTP/1.1\r\nHost: web\r\n\r\n":                       true,
		"POST /orders HTTP/1.1\r\nCookie: " + strings.Repeat("x", MaxHead): true,
		"GET /search?q=" + strings.Repeat("x", MaxHead):                    true,
		"GET /caf\xe9 HTTP/1.0\n\n":                                        true,
		"M-SEARCH * HTTP/1.1\r\n":                                          true,
		"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n":                                 true,
		"":                                                                 false,
		"GET /key\r\n":                                                     false,
		"GET /key":                                                         false,
		"OPTIONS rtsp://camera RTSP/1.0\r\n":                               false,
		"ERROR got GET / HTTP/1.1\n":                                       false,
		"\x16\x03\x01":                                                     false,
	} {
		if got := BeginsRequest([]byte(text)); got != want {
			t.Errorf("%.80q gave %v", text, got)
		}
	}
}
