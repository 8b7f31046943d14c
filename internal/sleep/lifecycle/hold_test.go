package lifecycle

import (
	"cmp"
	"fmt"
	"maps"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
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

// A holdCase is a Service, its Namespace and its workload, as YAML. What is left empty is the usual.
type holdCase struct {
	// own and namespace are the metadata of the Service and of the Namespace, and template is that of the pods.
	own, namespace, template string
	ports                    string
	statefulSet              bool
	// policies are the specs of NetworkPolicies.
	policies []string
	edit     func(*group.Objects)
	// want is the hold that is chosen, and warning a part of NeedsRelay, or "" for none.
	want, warning string
}

const (
	asksForPage  = `annotations: {wakeproxy.io/unidle: "true", wakeproxy.io/waiting-page: "true"}`
	unitWithPage = `annotations: {wakeproxy.io/idle-after: 10s, wakeproxy.io/together: "true", wakeproxy.io/waiting-page: "true"}`
)

func deploymentWith(t *testing.T, name, pod string) *workload.Workload {
	return workload.OfDeployment(fromYAML[appsv1.Deployment](t, `{metadata: {name: `+name+`}, spec: {template: {metadata: {labels: {app: web}}, spec: `+pod+`}}}`))
}

func (c holdCase) resolve(t *testing.T) (*group.Namespace, *group.Service) {
	template := fromYAML[corev1.PodTemplateSpec](t, `{metadata: {`+c.template+`}, spec: {containers: [{ports: [{name: web, containerPort: 8080}, {name: admin, containerPort: 9090}]}]}}`)
	template.Labels = labels.Merge(template.Labels, labels.Set{"app": "web"})
	web := metav1.ObjectMeta{Name: "web"}
	w := workload.OfDeployment(&appsv1.Deployment{ObjectMeta: web, Spec: appsv1.DeploymentSpec{Template: *template}})
	if c.statefulSet {
		w = workload.OfStatefulSet(&appsv1.StatefulSet{ObjectMeta: web, Spec: appsv1.StatefulSetSpec{Template: *template}})
	}
	ports := cmp.Or(c.ports, `{port: 80, targetPort: 8080}, {name: dns, port: 53, targetPort: 53, protocol: UDP}`)
	var o group.Objects
	o.Add(w)
	o.Add(fromYAML[corev1.Service](t, `{metadata: {name: web, `+cmp.Or(c.own, asksForPage)+`}, spec: {clusterIP: 10.96.0.1, selector: {app: web}, ports: [`+ports+`]}}`))
	o.Add(group.OfNamespace(fromYAML[corev1.Namespace](t, `metadata: {`+c.namespace+`}`), nil))
	for i, spec := range c.policies {
		o.Add(fromYAML[networkingv1.NetworkPolicy](t, fmt.Sprintf("{metadata: {name: p%d}, spec: %s}", i, spec)))
	}
	if c.edit != nil {
		c.edit(&o)
	}
	resolved, _ := group.Resolve(o, limits)
	return resolved, resolved.Services[0]
}

func checkWarning(t *testing.T, got error, want string) {
	t.Helper()
	if (got == nil) != (want == "") || got != nil && !strings.Contains(got.Error(), want) {
		t.Errorf("the Warning is %v, want %q", got, want)
	}
}

func checkHolds(t *testing.T, cases map[string]holdCase) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			n, s := c.resolve(t)
			if got := n.NodeSettings(s)[annotation.HoldChosen]; got != c.want {
				t.Errorf("it chooses %q, want %q", got, c.want)
			}
			checkWarning(t, n.LacksRelay(s), c.warning)
		})
	}
}

func TestOnlyHTTPThatMustBeReadIsRelayed(t *testing.T) {
	inherits := func(ports string, statefulSet bool, want, warning string) holdCase {
		return holdCase{own: "labels: {}", namespace: unitWithPage, ports: ports, statefulSet: statefulSet, want: want, warning: warning}
	}
	checkHolds(t, map[string]holdCase{
		"neither page nor probes":   {own: `annotations: {wakeproxy.io/unidle: "true"}`, want: "packet"},
		"the page":                  {want: "relay"},
		"probes":                    {own: `annotations: {wakeproxy.io/unidle: "true", wakeproxy.io/probe-paths: /ping}`, want: "relay"},
		"its own page, on any port": {ports: `{port: 5432}`, statefulSet: true, want: "relay"},
		"the owner's packets":       {namespace: `annotations: {wakeproxy.io/hold: packet}`, warning: annotation.Hold},
		"the owner's relay, in spite of a policy": {namespace: `annotations: {wakeproxy.io/hold: relay}`, policies: []string{`{}`}},
		"a default, on a port of any name":        inherits(`{name: web, port: 3000}`, false, "relay", ""),
		"a default, beside a port for TLS":        inherits(`{name: web, port: 3000}, {name: https, port: 443}`, false, "relay", ""),
		"a default, on a database's console":      inherits(`{name: redis-ui, port: 8081}`, false, "relay", ""),
		"a default, on a database's number":       inherits(`{port: 5432}`, false, "packet", ""),
		"a default, on its target's number":       inherits(`{port: 1, targetPort: 3306}`, false, "packet", ""),
		"a default, on a database's name":         inherits(`{name: tcp-redis, port: 7000}`, false, "packet", ""),
		"a default, on another appProtocol":       inherits(`{name: http, port: 80, appProtocol: kubernetes.io/h2c}`, false, "packet", ""),
		"a default, on a database with metrics":   inherits(`{name: db, port: 5432}, {name: http-metrics, port: 9187}`, false, "packet", ""),
		"a default, on a database with an API":    inherits(`{name: db, port: 5432}, {name: api, port: 8008}`, true, "packet", ""),
		"a default, on UDP":                       inherits(`{port: 80, protocol: UDP}`, false, "packet", ""),
		"a default, on a StatefulSet's HTTP":      inherits(`{port: 3000, appProtocol: HTTP}`, true, "relay", ""),
		"a default, on a StatefulSet's any":       inherits(`{name: web, port: 3000}`, true, "packet", "may be a database"),
	})
}

func TestNetworkPoliciesThatRuleOutTheRelay(t *testing.T) {
	const denyAll, named, two = `{policyTypes: [Ingress]}`, `{port: 80, targetPort: web}`, `{name: a, port: 80, targetPort: web}, {name: b, port: 81, targetPort: admin}`
	cases := map[string]holdCase{}
	for name, c := range map[string]struct {
		policies    []string
		ports, want string
	}{
		"one that denies all":            {[]string{denyAll}, "", "packet"},
		"one for a pod by its name":      {[]string{`{podSelector: {matchLabels: {statefulset.kubernetes.io/pod-name: web-0}}}`}, "", "packet"},
		"one for other pods":             {[]string{`{podSelector: {matchLabels: {app: db}}}`}, "", "relay"},
		"one for a neighbour's egress":   {[]string{`{podSelector: {matchLabels: {app: db}}, policyTypes: [Egress]}`}, "", "packet"},
		"one that allows all egress":     {[]string{`{policyTypes: [Egress], egress: [{}]}`}, "", "relay"},
		"one that admits everyone":       {[]string{`{ingress: [{}]}`}, "", "relay"},
		"that beside one that denies":    {[]string{denyAll, `{ingress: [{}]}`}, "", "relay"},
		"that for other pods":            {[]string{denyAll, `{podSelector: {matchLabels: {app: db}}, ingress: [{}]}`}, "", "packet"},
		"everyone, at the target port":   {[]string{`{ingress: [{ports: [{port: 8080}]}]}`}, "", "relay"},
		"everyone, at a range with it":   {[]string{`{ingress: [{ports: [{port: 8000, endPort: 9000}]}]}`}, "", "relay"},
		"everyone, at the Service's":     {[]string{`{ingress: [{ports: [{port: 80}]}]}`}, "", "packet"},
		"everyone, in another protocol":  {[]string{`{ingress: [{ports: [{protocol: UDP}]}]}`}, "", "packet"},
		"every pod, but nobody outside":  {[]string{`{ingress: [{from: [{namespaceSelector: {}}]}]}`}, "", "packet"},
		"ingress rules that do not bind": {[]string{denyAll, `{policyTypes: [Egress], ingress: [{}], egress: [{}]}`}, "", "packet"},
		"the target port's name":         {[]string{`{ingress: [{ports: [{port: web}]}]}`}, "", "relay"},
		"another port's name":            {[]string{`{ingress: [{ports: [{port: admin}]}]}`}, "", "packet"},
		"a name that the pods lack":      {[]string{`{ingress: [{ports: [{port: http}]}]}`}, "", "packet"},
		"a named target's number":        {[]string{`{ingress: [{ports: [{port: 8080}]}]}`}, named, "relay"},
		"a named target's range":         {[]string{`{ingress: [{ports: [{port: 8000, endPort: 9000}]}]}`}, named, "relay"},
		"not a named target's number":    {[]string{`{ingress: [{ports: [{port: 9090}]}]}`}, named, "packet"},
		"one of two ports":               {[]string{`{ingress: [{ports: [{port: web}]}]}`}, two, "packet"},
		"a policy for each of them":      {[]string{`{ingress: [{ports: [{port: web}]}]}`, `{ingress: [{ports: [{port: 9090}]}]}`}, two, "relay"},
		"all but a port that is ignored": {[]string{`{ingress: [{ports: [{port: web}]}]}`}, named + `, {name: metrics, port: 9090, targetPort: admin}`, "relay"},
	} {
		cases[name] = holdCase{policies: c.policies, ports: c.ports, want: c.want, warning: map[string]string{"packet": "the NetworkPolicy p0"}[c.want]}
	}
	checkHolds(t, cases)
}

func TestOtherGuardsThatRuleOutTheRelay(t *testing.T) {
	const ambient, istio, linkerd = `labels: {istio.io/dataplane-mode: ambient}`, `labels: {istio-injection: enabled}`, `annotations: {linkerd.io/inject: enabled}`
	calico := &group.OtherPolicy{ObjectMeta: metav1.ObjectMeta{Name: "deny"}, Kind: "GlobalNetworkPolicy.crd.projectcalico.org"}
	checkHolds(t, map[string]holdCase{
		"another kind of policy":           {edit: func(o *group.Objects) { o.Add(calico) }, want: "packet", warning: "GlobalNetworkPolicy.crd.projectcalico.org deny"},
		"a kind that cannot be listed":     {edit: func(o *group.Objects) { o.PolicyDoubt = errDenied }, want: "packet", warning: "may guard its pods (denied)"},
		"an unknown Namespace":             {edit: func(o *group.Objects) { o.Settings = nil }, want: "packet", warning: "its Namespace"},
		"no known workload":                {edit: func(o *group.Objects) { o.Workloads = nil }, want: "packet", warning: "no pod template"},
		"a kind that is not watched":       {namespace: asksForPage, own: `annotations: {wakeproxy.io/unidle: "true", wakeproxy.io/targets: rollout/web}`, want: "packet", warning: "template of rollout/web"},
		"an ambient Namespace":             {namespace: ambient, want: "packet", warning: "Istio's ambient mesh"},
		"an ambient pod":                   {template: ambient, want: "packet", warning: "Istio's ambient mesh"},
		"a pod that leaves it":             {namespace: ambient, template: `labels: {istio.io/dataplane-mode: none}`, want: "relay"},
		"a pod that only wants no sidecar": {namespace: ambient, template: `labels: {sidecar.istio.io/inject: "false"}`, want: "packet", warning: "ambient"},
		"Istio's injection":                {namespace: istio, want: "packet", warning: "Istio's sidecar"},
		"that by revision":                 {namespace: `labels: {istio.io/rev: canary}`, want: "packet", warning: "Istio's sidecar"},
		"that turned off":                  {namespace: `labels: {istio-injection: disabled}`, want: "relay"},
		"a pod that asks for it":           {template: `annotations: {sidecar.istio.io/inject: "true"}`, want: "packet", warning: "Istio's sidecar"},
		"a pod that declines it":           {namespace: istio, template: `labels: {sidecar.istio.io/inject: "false"}`, want: "relay"},
		"a pod that has it by hand":        {template: `labels: {sidecar.istio.io/inject: "false"}, annotations: {sidecar.istio.io/status: "{}"}`, want: "packet", warning: "Istio's sidecar"},
		"Kuma's injection":                 {namespace: `labels: {kuma.io/sidecar-injection: enabled}`, want: "packet", warning: "Kuma"},
		"Consul's injection":               {template: `annotations: {consul.hashicorp.com/connect-inject: "true"}`, want: "packet", warning: "Consul"},
		"Linkerd's injection":              {namespace: linkerd, want: "packet", warning: "Linkerd"},
		"a pod that asks for that":         {template: linkerd, want: "packet", warning: "Linkerd"},
		"a pod that declines that":         {namespace: linkerd, template: `annotations: {linkerd.io/inject: disabled}`, want: "relay"},
	})
}

func TestTheProbesThatArePublished(t *testing.T) {
	const tcp = `{containers: [{readinessProbe: {tcpSocket: {port: 81}}}]}`
	readiness := func(probe string) []string {
		return []string{tcp, `{containers: [{name: c, readinessProbe: ` + probe + `}]}`}
	}
	for name, c := range map[string]struct {
		pods      []string
		namespace string
		// With a warning, the nodes must wait for kubelet.
		want, warning string
	}{
		"none":           {pods: []string{`{containers: [{livenessProbe: {exec: {}}}]}`}},
		"twice the same": {pods: []string{tcp, tcp}, want: `[{"scheme":"tcp","port":81}]`},
		"two workloads' own": {
			pods: []string{tcp, `{initContainers: [{startupProbe: {httpGet: {port: 82}}}]}`},
			want: `[{"scheme":"tcp","port":81},{"scheme":"http","port":82,"path":"/"}]`,
		},
		"a request": {
			pods: []string{`{containers: [{ports: [{name: admin, containerPort: 9443}], readinessProbe: {httpGet: {scheme: HTTPS, port: admin, path: "@x/ready?a=1",
			  httpHeaders: [{name: host, value: shop}]}}}]}`},
			want: `[{"scheme":"https","port":9443,"path":"/@x/ready?a=1","headers":{"Host":["shop"]}}]`,
		},
		"a command":                 {pods: readiness(`{exec: {}}`), warning: "deployment/b has a probe in container c that runs a command"},
		"a command at startup":      {pods: []string{`{containers: [{startupProbe: {exec: {}}, readinessProbe: {tcpSocket: {port: 81}}}]}`}, warning: "runs a command"},
		"a sidecar's command":       {pods: []string{`{initContainers: [{readinessProbe: {exec: {}}}]}`}, warning: "runs a command"},
		"gRPC":                      {pods: readiness(`{grpc: {port: 81}}`), warning: "gRPC"},
		"a request to another host": {pods: readiness(`{httpGet: {host: example.com, port: 80}}`), warning: "names a host"},
		"a connection to one":       {pods: readiness(`{tcpSocket: {host: example.com, port: 80}}`), warning: "names a host"},
		"an unknown port":           {pods: readiness(`{tcpSocket: {port: http}}`), warning: "names a port"},
		"a secret":                  {pods: readiness(`{httpGet: {port: 80, httpHeaders: [{name: authorization, value: secret}]}}`), warning: "header Authorization"},
		"several passes":            {pods: readiness(`{tcpSocket: {port: 81}, successThreshold: 2}`), warning: "successThreshold"},
		"a readiness gate":          {pods: []string{`{readinessGates: [{conditionType: a}]}`}, warning: "readiness gate"},
		"a mesh":                    {pods: []string{tcp}, namespace: `labels: {istio-injection: enabled}`, warning: "Istio's sidecar"},
		"no template":               {warning: "no pod template"},
		"a bad default, which the nodes never see": {pods: readiness(`{exec: {}}`), namespace: `annotations: {wakeproxy.io/awake: never}`, warning: "runs a command"},
	} {
		t.Run(name, func(t *testing.T) {
			n, s := holdCase{own: `annotations: {wakeproxy.io/unidle: "true", wakeproxy.io/release: probe}`, namespace: c.namespace, edit: func(o *group.Objects) {
				o.Workloads = nil
				for i, pod := range c.pods {
					o.Add(deploymentWith(t, string(rune('a'+i)), pod))
				}
			}}.resolve(t)
			checkWarning(t, n.CannotProbe(s), c.warning)
			written := labels.Merge(s.Annotations, n.NodeSettings(s))
			if got := written[annotation.ReadinessProbes]; c.warning == "" && got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
			maps.DeleteFunc(written, func(_, value string) bool { return value == "" })
			if agent := annotation.Parse(written); len(agent.Errors) > 0 || agent.ReleaseOnProbe != (c.warning == "") {
				t.Errorf("an agent reads %v as %+v", written, agent)
			}
		})
	}
}
