package group

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

const chartDefaults = `
- selector: env=preview
  annotations: {idle-after: 30m, wakeproxy.io/together: true}
- selector: env in (preview, staging), size = large
  annotations: {idle-after: 2h}
- selector: "!env"
  annotations: {observe: yes}`

func TestWhereANamespaceGetsItsDefaults(t *testing.T) {
	chart, err := ReadChartDefaults([]byte(chartDefaults))
	if err != nil {
		t.Fatal(err)
	}
	const preview, large = " from the chart's defaults for env=preview", " from the chart's defaults for env in (preview,staging),size=large"
	for _, c := range []struct{ name, labels, idleAfter, want string }{
		{"shop", "env=production", "", ""},
		{"shop", "env=production", "1m", "idle-after=1m from the Namespace"},
		{"pr-1", "env=preview", "", "idle-after=30m" + preview + ", together=true" + preview},
		{"pr-1", "env=preview,size=large", "", "idle-after=2h" + large + ", together=true" + preview},
		{"pr-1", "env=preview,size=large", "never", "idle-after=never from the Namespace, together=true" + preview},
		{"ecosystem", "", "", "observe=true from the chart's defaults for !env"},
		{"kube-system", "env=production", "", ""},
		{"kube-system", "env=production", "1m", "refused"},
		{"kube-system", "env=preview", "", "refused"},
		{"kube-flannel", "", "", ""},
		{"cnpg-system", "", "", ""},
		{"openshift-dns", "", "", ""},
		{"cert-manager", "env=preview", "", "refused"},
		{"wakeproxy-nodes", "", "", ""},
		{"billing-system", "env=preview", "1m", "idle-after=1m from the Namespace"},
	} {
		o := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: c.name, Annotations: map[string]string{"other": "x"}}}
		if o.Labels, _ = labels.ConvertSelectorToLabelsMap(c.labels); c.idleAfter != "" {
			o.Annotations[annotation.IdleAfter] = c.idleAfter
		}
		settings := OfNamespace(o, chart)
		var got []string
		for _, key := range slices.Sorted(maps.Keys(settings.Defaults)) {
			got = append(got, fmt.Sprintf("%s=%s from %s", annotation.Short(key), settings.Defaults[key], settings.sourceOf(key)))
		}
		if settings.Refusal != (Refusal{}) {
			got = append(got, "refused")
		}
		if strings.Join(got, ", ") != c.want {
			t.Errorf("%+v has %q", c, got)
		}
	}
}

func TestOneWrongEntryLeavesNoChartDefaults(t *testing.T) {
	for entry, want := range map[string]string{
		`{selector: "env=a b", annotations: {idle-after: never}}`: `entry 4 has the selector "env=a b"`,
		`{annotations: {idle-after: 1h}}`:                         `entry 4 has the selector ""`,
		`{selector: a=b}`:                                         "entry 4 has no annotation",
		`{selector: a=b, annotations: {idle-after: 1h, wakeproxy.io/idle-after: never}}`: "twice",
		`{selector: a=b, annotation: {idle-after: 1h}}`:                                  `unknown field "annotation"`,
		`{selector: {matchLabels: {a: b}}, annotations: {idle-after: 1h}}`:               "want a list such as",
	} {
		if chart, err := ReadChartDefaults([]byte(chartDefaults + "\n- " + entry)); chart != nil || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s gives %v, %v", entry, chart, err)
		}
	}
}
