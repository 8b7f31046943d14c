package objectfile

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/files/document"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

const service = `apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 80}]
`

const slice = `apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [10.244.1.10]}]
`

const endpoints = `apiVersion: v1
kind: Endpoints
metadata: {name: web}
subsets: [{addresses: [{ip: 10.244.1.10}], notReadyAddresses: [{ip: 10.244.1.11}], ports: [{port: 8080}]}]
`

// logs is as kubectl cluster-info dump prints those of a container that writes anything.
const logs = "==== START logs for container app of pod a/b ====\n{\"kind\":\"Service\"}\n---\n\x00\xff\n" +
	"==== END logs for container other of pod a/b ====\nno line break==== END logs for container app of pod a/b ====\n"

// read returns each address with its pool, and the warnings.
func read(text string) (routes, warnings string, err error) {
	f, err := Parse("app.yaml", []byte(text))
	if err != nil {
		return "", "", err
	}
	objects, notices := Merge([]*File{f}, "node1", true)
	p := plan.New(plan.Settings{}, rules.Abilities{Families: rules.Families[:]})
	p.Apply(objects)
	p.Plan(time.Now())
	for _, s := range p.Rules().Sorted() {
		for _, port := range s.Ports {
			routes += fmt.Sprint(s.Name, " ", port.Frontends[0].Address, " ", port.Cluster)
		}
	}
	return routes, strings.Join(append(f.Warnings, notices...), "\n"), nil
}

func asJSON(text string) string {
	converted, _ := yaml.YAMLToJSON([]byte(text))
	indented, _ := json.MarshalIndent(json.RawMessage(converted), "", "\t")
	return string(indented)
}

func TestFormsThatPeopleHave(t *testing.T) {
	both := service + "---\n" + slice
	utf16 := func(order unicode.Endianness) string {
		text, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(both, "\n", "\r\n"))
		return text
	}
	for name, text := range map[string]string{
		"documents":              both,
		"Helm":                   "---\n# Source: a.yaml\n---\n--- # empty\napiVersion: apps/v1\nkind: Deployment\nspec: {x: 1}\n---\n" + both + "...\n---\n",
		"Knative":                "apiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web}\n---\n" + both,
		"a directive":            "%YAML 1.1\n---\n" + both,
		"CRLF":                   strings.ReplaceAll(both, "\n", "\r\n"),
		"CR":                     strings.ReplaceAll(both, "\n", "\r"),
		"other kinds":            "apiVersion: v1\nkind: ConfigMap\n---\napiVersion: networking.k8s.io/v1\nkind: Ingress\n---\n" + both,
		"a BOM":                  "\ufeff" + both,
		"UTF-16 LE":              utf16(unicode.LittleEndian),
		"UTF-16 BE":              utf16(unicode.BigEndian),
		"a List":                 `{"apiVersion":"v1","kind":"List","items":[` + asJSON(service) + "," + asJSON(slice) + "]}",
		"a typed list":           `{"apiVersion":"v1","kind":"ServiceList","items":[` + asJSON(service[len("apiVersion: v1\nkind: Service\n"):]) + "]}" + asJSON(slice),
		"an array":               "[" + asJSON(service) + "," + asJSON(slice) + "]",
		"a JSON stream":          asJSON(service) + "\n" + asJSON(slice),
		"Endpoints":              service + "---\n" + endpoints,
		"content after a marker": "--- " + strings.Join(strings.Fields(asJSON(service)), "") + "\n--- # next\n" + slice,
		"YAML 1.2":               "%YAML 1.2\n---\n" + service + "...\n" + slice,
		"an end first":           "...\n" + both,
		"JSON, then YAML":        asJSON(service) + "\n---\n" + slice,
		"other line breaks":      "# a\u2028# b\u0085# c\u2029\n" + both,
		"merged keys":            strings.Replace(both, "{name: web}", "{<<: {name: other}, name: web}", 1),
		"a dump in JSON":         asJSON(service) + "\n" + logs + asJSON(slice) + "\n" + logs,
		"a dump in YAML":         service + logs + "---\n" + slice + logs,
		"a dump with CRLF":       strings.ReplaceAll(service+logs+"---\n"+slice, "\n", "\r\n"),
		"both, as in get":        both + "---\n" + strings.ReplaceAll(endpoints, "1.10", "1.99"),
	} {
		if got, warnings, err := read(text); got != "default/web 10.96.0.10:80/tcp [10.244.1.10:8080]" || warnings != "" || err != nil {
			t.Errorf("%s: got %q, warnings %q, error %v", name, got, warnings, err)
		}
	}
}

func TestWarnings(t *testing.T) {
	exposed := "apiVersion: v1\nkind: Service\nmetadata:\n  creationTimestamp: null\n  name: web\nspec:\n  ports:\n  - port: 80\n    targetPort: 8080\n  selector: {app: web}\nstatus:\n  loadBalancer: {}\n"
	for text, want := range map[string]string{
		exposed: "Service default/web has no cluster IP yet; 198.18.0.1 stands in",
		"apiVersion: v1\nname: chart\n---\n" + service:                   "app.yaml: the document at line 1 is skipped, as it is no Kubernetes object",
		"resources: [web.yaml]\n---\n" + service:                         "app.yaml: the document at line 1 is skipped, as it is no Kubernetes object",
		service + "---\n- {op: remove}\n- {op: add}\n":                   "app.yaml: the document at line 7 is skipped, as it is no Kubernetes object",
		service + "  sessionAfinity: x":                                  `app.yaml: Service "web": unknown field "spec.sessionAfinity"`,
		service + "---\n" + strings.Replace(slice, "Slice", "Slices", 1): `app.yaml: EndpointSlices "web-1" is skipped, as discovery.k8s.io/v1 has no such kind`,
		service + "---\n" + service:                                      "app.yaml: Service default/web is ignored, as app.yaml has it already",
	} {
		if routes, got, err := read(text); got != want || routes == "" || err != nil {
			t.Errorf("got %q, %q, %v; want %q", routes, got, err, want)
		}
	}
}

func TestErrorsNameFileObjectAndField(t *testing.T) {
	with := strings.Replace
	for text, want := range map[string]string{
		with(service, "80", "70000", 1):                    `Service "web": spec.ports[0].port: Invalid value: 70000`,
		with(service, "80", `"80"`, 1):                     `Service "web": spec.ports[0].port is "80": got a string, want int32`,
		with(service, "80", "80, protocol: tcp", 1):        `spec.ports[0].protocol: Unsupported value: "tcp"`,
		with(service, "port:", "prot:", 1):                 `unknown field "spec.ports[0].prot"`,
		with(service, "10.96.0.10", "10.96.0", 1):          `spec.clusterIP: Invalid value: "10.96.0"`,
		with(service, "name: web", `name: "a b"`, 1):       "metadata.name",
		with(service, "v1", "v1beta3", 1):                  "portalIP became spec.clusterIP, publicIPs became spec.externalIPs, and createExternalLoadBalancer became",
		with(service, "Service", "service", 1):             "kind: want Service",
		with(service, "kind: Service\n", "", 1):            "line 1 has no kind",
		with(slice, "/v1", "/v1beta1", 1):                  "use discovery.k8s.io/v1",
		with(slice, "10.244.1.10", `"fd00::1"`, 1):         "endpoints[0].addresses[0]: Invalid value: \"fd00::1\": must be an IPv4 address",
		service + "  loadBalancerSourceRanges: [10.0.0.1]": "spec.loadBalancerSourceRanges[0]",
		service + slice: `key "apiVersion" already set`,
		service + "---\n" + with(slice, "IPv4", "[IPv4", 1):                                                   "line 11",
		asJSON(service) + "\n" + asJSON(slice) + "\nwords":                                                    "did not find expected <document start>",
		"{kind: List, items: []}\n" + service:                                                                 "did not find expected <document start>",
		"{}\n" + logs + "{\"kind\": }":                                                                        "the document at line 8: invalid character",
		service + logs[:60]:                                                                                   "the log that starts at line 7 has no end",
		"a: &a " + strings.Repeat("x", 100<<10) + "\nb: [" + strings.Repeat("*a,", 1000) + "]":                "aliases, up to the document at line 1, stand for over 1 MiB more",
		strings.Repeat("---\na: &a "+strings.Repeat("x", 100<<10)+"\nb: ["+strings.Repeat("*a,", 9)+"]\n", 3): "up to the document at line 4",
		"a: &a [*a]":      "contains itself",
		"just words":      "not a Kubernetes object",
		"a\x00p\x00i\x00": "not text",
		strings.Repeat("[", 200) + strings.Repeat("]", 200): "nested more than 100 deep",
		"a: " + strings.Repeat("[", 1<<20):                  "max depth",
		"a: &a [x,x,x,x,x,x,x,x,x]\nb: &b [*a,*a,*a,*a,*a,*a,*a,*a,*a]\nc: &c [*b,*b,*b,*b,*b,*b,*b,*b,*b]\nd: &d [*c,*c,*c,*c,*c,*c,*c,*c,*c]\ne: [*d,*d,*d,*d,*d,*d,*d,*d,*d]": "excessive aliasing",
	} {
		if _, _, err := read(text); err == nil || !strings.HasPrefix(err.Error(), "app.yaml: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestSizeLimit(t *testing.T) {
	if _, err := Load([]string{"-"}, io.LimitReader(endless{}, 2*document.MaxSize)); err == nil || !strings.Contains(err.Error(), "larger than 128 MiB") {
		t.Errorf("got %v", err)
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{service + "---\n" + slice, endpoints, asJSON(service), `{"kind":"List","items":[null,[]]}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, _, err := read(text); err != nil && !strings.HasPrefix(err.Error(), "app.yaml: ") {
			t.Errorf("the error does not name the file: %v", err)
		}
	})
}
