package lifecycle

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

func fromYAML[T any](t *testing.T, text string) *T {
	t.Helper()
	var object T
	if err := yaml.UnmarshalStrict([]byte(text), &object); err != nil {
		t.Fatal(err)
	}
	return &object
}

const heldService = `{metadata: {name: web, annotations: {wakeproxy.io/unidle: "true", wakeproxy.io/release: probe}}, spec: {selector: {app: web},
  ports: [{port: 80, targetPort: 8080}, {port: 53, targetPort: 53, protocol: UDP}]}}`

func deploymentWith(t *testing.T, name, pod string) *workload.Workload {
	return workload.OfDeployment(fromYAML[appsv1.Deployment](t, `{metadata: {name: `+name+`}, spec: {template: {metadata: {labels: {app: web}}, spec: `+pod+`}}}`))
}

func wayToHold(t *testing.T, o group.Objects) map[string]string {
	o.Services = []*corev1.Service{fromYAML[corev1.Service](t, heldService)}
	resolved, _ := group.Resolve(o, limits)
	return resolved.NodeSettings(resolved.Services[0])
}

func TestTheWayToHoldThatIsChosen(t *testing.T) {
	const denyAll = `{policyTypes: [Ingress]}`
	for name, c := range map[string]struct {
		policies []string
		want     string
	}{
		"no policy":                      {nil, "relay"},
		"one that denies all":            {[]string{denyAll}, "packet"},
		"one for other pods":             {[]string{`{podSelector: {matchLabels: {app: db}}}`}, "relay"},
		"one for a neighbour's egress":   {[]string{`{podSelector: {matchLabels: {app: db}}, policyTypes: [Egress]}`}, "packet"},
		"one that allows all egress":     {[]string{`{policyTypes: [Egress], egress: [{}]}`}, "relay"},
		"one that admits everyone":       {[]string{`{ingress: [{}]}`}, "relay"},
		"that beside one that denies":    {[]string{denyAll, `{ingress: [{}]}`}, "relay"},
		"that for other pods":            {[]string{denyAll, `{podSelector: {matchLabels: {app: db}}, ingress: [{}]}`}, "packet"},
		"everyone, at the target port":   {[]string{`{ingress: [{ports: [{port: 8080}]}]}`}, "relay"},
		"everyone, at a range with it":   {[]string{`{ingress: [{ports: [{port: 8000, endPort: 9000}]}]}`}, "relay"},
		"everyone, at the Service's":     {[]string{`{ingress: [{ports: [{port: 80}]}]}`}, "packet"},
		"everyone, in another protocol":  {[]string{`{ingress: [{ports: [{protocol: UDP}]}]}`}, "packet"},
		"every pod, but nobody outside":  {[]string{`{ingress: [{from: [{namespaceSelector: {}}]}]}`}, "packet"},
		"ingress rules that do not bind": {[]string{denyAll, `{policyTypes: [Egress], ingress: [{}], egress: [{}]}`}, "packet"},
	} {
		o := group.Objects{Workloads: []*workload.Workload{deploymentWith(t, "web", "{}")}}
		for _, spec := range c.policies {
			o.Policies = append(o.Policies, fromYAML[networkingv1.NetworkPolicy](t, "spec: "+spec))
		}
		if got := wayToHold(t, o)[annotation.HoldChosen]; got != c.want {
			t.Errorf("%s: it chooses %s, want %s", name, got, c.want)
		}
	}

	database := workload.OfStatefulSet(fromYAML[appsv1.StatefulSet](t, `{spec: {template: {metadata: {labels: {app: web}}}}}`))
	if got := wayToHold(t, group.Objects{Workloads: []*workload.Workload{database}})[annotation.HoldChosen]; got != "packet" {
		t.Errorf("for a StatefulSet it chooses %s", got)
	}
}

func TestTheProbesThatArePublished(t *testing.T) {
	const tcp = `{containers: [{readinessProbe: {tcpSocket: {port: 81}}}]}`
	for name, c := range map[string]struct {
		pods []string
		want string
	}{
		"none":            {[]string{`{containers: [{livenessProbe: {tcpSocket: {port: 81}}}]}`}, ""},
		"a command":       {[]string{`{containers: [{readinessProbe: {exec: {}}}]}`}, ""},
		"another host":    {[]string{`{containers: [{readinessProbe: {httpGet: {host: example.com, port: 80}}}]}`}, ""},
		"an unknown port": {[]string{`{containers: [{readinessProbe: {tcpSocket: {port: http}}}]}`}, ""},
		"twice the same":  {[]string{tcp, tcp}, `[{"scheme":"tcp","port":81}]`},
		"two workloads' own": {
			[]string{tcp, `{initContainers: [{startupProbe: {httpGet: {port: 82}}}]}`},
			`[{"scheme":"tcp","port":81},{"scheme":"http","port":82,"path":"/"}]`,
		},
		"a request, without its secrets": {
			[]string{`{containers: [{ports: [{name: admin, containerPort: 9443}], readinessProbe: {httpGet: {scheme: HTTPS, port: admin, path: "@x/ready?a=1",
			  httpHeaders: [{name: host, value: shop}, {name: authorization, value: secret}]}}}]}`},
			`[{"scheme":"https","port":9443,"path":"/@x/ready?a=1","headers":{"Host":["shop"]}}]`,
		},
	} {
		var o group.Objects
		for i, pod := range c.pods {
			o.Workloads = append(o.Workloads, deploymentWith(t, string(rune('a'+i)), pod))
		}
		got := wayToHold(t, o)[annotation.ReadinessProbes]
		if got != c.want {
			t.Errorf("%s:\ngot  %s\nwant %s", name, got, c.want)
		}
		if errs := annotation.Parse(map[string]string{annotation.ReadinessProbes: got}).Errors; got != "" && len(errs) > 0 {
			t.Errorf("%s: an agent says %v", name, errs)
		}
	}
}
