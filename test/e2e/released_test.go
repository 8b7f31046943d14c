package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A surface is what programs can rely on in one build, as a set of facts such as "wake has --wait".
type surface struct {
	t      *testing.T
	binary string
	// release is "" for today's build.
	release lab.Release
	facts   map[string]bool
}

func (s *surface) add(parts ...any) { s.facts[strings.TrimSpace(fmt.Sprintln(parts...))] = true }

func (s *surface) run(args ...string) string {
	s.t.Helper()
	return lab.Self().Run(s.t, append([]string{s.binary}, args...)...)
}

var (
	commandLine = regexp.MustCompile(`(?m)^  ([a-z]+)  +[A-Z]`)
	flagLine    = regexp.MustCompile(`(?m)^ +(-\w)?,? *(--[a-z-]+)( \S)?.*?(\(default .*\))?$`)
)

func (s *surface) addFlags() {
	commands := [][]string{nil}
	for _, found := range commandLine.FindAllStringSubmatch(s.run("--help"), -1) {
		commands = append(commands, found[1:])
	}
	for _, command := range commands {
		_, help, _ := strings.Cut(s.run(append(command, "--help")...), "\nFlags:")
		for _, found := range flagLine.FindAllStringSubmatch(help, -1) {
			short, name, takesValue, fallback := found[1], found[2], found[3] != "", found[4]
			s.add("flag", command, name, "takes a value:", takesValue)
			for _, detail := range []string{short, fallback} {
				if detail != "" {
					s.add("flag", command, name, detail)
				}
			}
		}
	}
}

// addJSON adds the path and type of each field, and with withValues also what it is.
func (s *surface) addJSON(what, text string, withValues bool) {
	var document any
	if err := json.Unmarshal([]byte(text), &document); err != nil {
		s.t.Fatalf("%s: %v\n%s", what, err, text)
	}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		s.add("JSON", what, path, fmt.Sprintf("%T", value))
		switch value := value.(type) {
		case map[string]any:
			for key, field := range value {
				walk(path+"."+key, field)
			}
		case []any:
			for _, item := range value {
				walk(path+"[]", item)
			}
		default:
			if withValues {
				s.add("JSON", what, path, "=", value)
			}
		}
	}
	walk("", document)
}

// addAnnotations takes the names from the release's own manual. Each is tried with a good value, whose
// plan must stay the same, and with a bad one.
func (s *surface) addAnnotations() {
	values := map[string]string{
		"idle-after": "10m", "unidle": "true", "hold-timeout": "30s", "hold": "packet", "ignore-sources": "10.0.0.0/8, 10.1.2.3",
		"targets": "deployment/web,rollout.argoproj.io/web", "depends-on": "db,cache", "placeholder": "false",
		"idled-at": "2026-01-02T15:04:05Z", "unidle-targets": `[{"kind":"Deployment","name":"web","group":"apps","replicas":3}]`,
		"phase": "waking", "hold-chosen": "packet", "awake-until": "2026-01-02T15:04:05Z",
		"release": "probe", "ignore-ports": "metrics,81", "ignore-silent": "5m", "probe-paths": "/healthz", "probe-agents": "Pingdom*",
		"waiting-page": "true", "paused": "true", "awake": "Mon-Fri 08:00-19:00 Europe/Berlin", "observe": "true", "together": "true",
		"balance": "round-robin", "weight": "50", "reset-connections": "true", "wake-failed": "true",
		"readiness-probes": `[{"scheme":"http","port":8080,"path":"/ready"}]`, "inherited": `{"idle-after":"10m","together":"true"}`,
	}
	manual, err := os.ReadFile(filepath.Join(lab.LastRelease(s.t).Checkout(s.t), "docs", "reference.md"))
	lab.Must(s.t, err)
	_, section, _ := strings.Cut(string(manual), "\n## Annotations")
	section, _, _ = strings.Cut(section, "\n## ")
	firstColumn := strings.Join(regexp.MustCompile(`(?m)^\|[^|]*`).FindAllString(section, -1), "")
	rows := regexp.MustCompile("`([a-z-]+)`").FindAllStringSubmatch(firstColumn, -1)
	lab.Must(s.t, lab.Equal("the number of annotations in the manual", len(rows), len(values)))
	for _, row := range rows {
		name := "wakeproxy.io/" + row[1]
		for _, value := range []string{values[row[1]], "?"} {
			store := lab.NewManifests(s.t, exposed.Annotated(unidle, "true", name, value))
			plan := s.run("render", "-o", "json", "--node", "node1", "-f", string(store))
			s.addJSON("render with "+name+"="+value, plan, value != "?")
			s.add("annotation", name, value, "is refused:", strings.Contains(plan, "InvalidAnnotation"))
		}
	}
}

func (s *surface) addOutputs() {
	demo := filepath.Join(lab.LastRelease(s.t).Checkout(s.t), "examples", "demo")
	rich := lab.NewManifests(s.t, guarded(balanced, "203.0.113.0/28").With(here1, there1, there2+" unready"))
	for i, input := range []string{demo, string(rich)} {
		for _, command := range [][]string{{"render"}, {"explain", "default/web"}, {"explain", "10.96.0.10:80", "--from", "10.244.1.2"}} {
			output := s.run(append(command, "-o", "json", "-f", input, "--node", "node1", "--cluster-cidr", lab.ClusterCIDR)...)
			s.addJSON(fmt.Sprint(command, i), output, false)
		}
	}
}

func (s *surface) addPages(who string, c lab.Client, base string, paths ...string) {
	for _, path := range paths {
		page := c.Get(base + path)
		lab.Must(s.t, page.Is(200))
		kind := page.Header.Get("Content-Type")
		s.add("page", who, path, kind)
		if strings.HasPrefix(kind, "application/json") {
			s.addJSON(who+path, page.Body, false)
		}
		if path == "/metrics" {
			s.addMetrics(who, page.Body)
		}
	}
}

func (s *surface) addMetrics(who, text string) {
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text))
	lab.Must(s.t, err)
	for name, family := range families {
		// The others are the libraries', and come and go with the requests that happened to be made.
		if !strings.HasPrefix(name, "wakeproxy_") && !strings.HasPrefix(name, "kubeproxy_") && !series.MatchString(name+" ") {
			continue
		}
		metric := family.GetMetric()[0]
		s.add("metric", who, name, family.GetType())
		for _, label := range metric.GetLabel() {
			s.add("metric", who, name, "label", label.GetName())
		}
		for _, bucket := range metric.GetHistogram().GetBucket() {
			s.add("metric", who, name, "bucket", bucket.GetUpperBound())
		}
	}
}

// addRunning takes the build's agents and controller through a sleep and a wake, so that they have
// something to show.
func (s *surface) addRunning() {
	t := s.t
	w := newWorldWithoutAgents(t)
	for i, p := range []lab.Proxy{lab.NFTables, lab.IPTables} {
		w.agents = append(w.agents, p.At(s.release).Start(t, w.Nodes[i].Host, w.Cluster, "--report-interval=1s", "--profiling"))
	}
	w.Controller = s.binary
	_, controller := w.StartController(t, w.Config.Host)
	n := w.tenant(t)
	w.Put(t, balanced.With(here1))
	address := n.app("web", 1, annotation.IdleAfter, "1h")
	command := func(args ...string) string { return s.run(append(args, "--kubeconfig", w.Admin, "-n", n.namespace)...) }
	s.add("idle prints", command("idle", "web", "--timeout=2m"))
	s.addJSON("status when asleep", command("status", "-o", "json"), false)
	for _, key := range slices.Sorted(maps.Keys(n.annotations("web"))) {
		s.add("a Service that sleeps has", key)
	}
	s.add("a Service that sleeps has", n.annotations("web")[annotation.UnidleTargets], n.placeholders())
	local := lab.Client{Host: lab.Self()}
	lab.Eventually(t, func() error {
		return lab.Has(local.Get(controller+"/metrics").Body, "wakeproxy_replica_seconds_saved_total{")
	})
	for i, node := range w.Nodes {
		lab.Must(t, lab.Greeting(dial(t, lab.Client{Host: node.Pod}, lab.TCP, lab.At(address))).Is(lab.Answered))
		n.awaitAwake("web")
		lab.Eventually(t, func() error { return lab.Client{Host: node.Host}.Get("http://127.0.0.1:10256/readyz").Is(200) })
		s.addPages(w.agents[i].Mode, lab.Client{Host: node.Host}, "http://127.0.0.1:10256", "/healthz", "/livez", "/readyz")
	}
	// A last client that is a node gives the row the most fields.
	var status string
	lab.Eventually(t, func() error {
		for _, node := range w.Nodes {
			lab.Client{Host: node.Host}.Try(lab.TCP, lab.At(address))
		}
		status = command("status", "-o", "json")
		return lab.Has(status, "lastUse", "whyAwake", `"node": "node`)
	})
	s.addJSON("status when awake", status, false)
	s.addPages("controller", local, controller, "/metrics", "/healthz", "/livez", "/readyz")
	s.addPages("health port", n.Out(), "http://192.168.10.11:32000", "/")
	for i, node := range w.Nodes {
		s.addPages(w.agents[i].Mode, lab.Client{Host: node.Host}, "http://127.0.0.1:10249", "/metrics", "/proxyMode", "/configz", "/healthz", "/rules", "/syncError", "/debug/pprof/")
	}
}

// changedOnPurpose matches the facts that CHANGELOG.md lists as changed: the default hold, and a field of the plan
// that no page has shown.
var changedOnPurpose = regexp.MustCompile(`^JSON render with .* \.services\[\]\.ports\[\]\.hold = relay$|^JSON .*render.* \.node\.logGroup `)

func TestAllThatWasReleasedIsStillThere(t *testing.T) {
	t.Parallel()
	released := &surface{release: lab.LastRelease(t), binary: lab.LastRelease(t).Binary(t), facts: map[string]bool{}}
	today := &surface{binary: lab.Wakeproxy(), facts: map[string]bool{}}
	for name, s := range map[string]*surface{"released": released, "today": today} {
		t.Run(name, func(t *testing.T) {
			s.t = t
			s.addFlags()
			s.addAnnotations()
			s.addOutputs()
			s.addRunning()
		})
	}
	facts := slices.Sorted(maps.Keys(released.facts))
	for _, fact := range facts {
		if !today.facts[fact] && !changedOnPurpose.MatchString(fact) {
			t.Errorf("only the release has: %s", fact)
		}
	}
	// One of each kind, in case a reader above has stopped finding any.
	lab.Must(t, lab.Has(strings.Join(facts, "\n"),
		"flag [] --report-interval (default 10s)", "flag [status] --namespace -n", "annotation wakeproxy.io/hold packet is refused: false",
		"metric nftables wakeproxy_hold_outcomes_total label outcome", "metric controller wakeproxy_wake_duration_seconds bucket 300",
		"page iptables /configz application/json", "JSON status when awake [].whyAwake string"))
}
