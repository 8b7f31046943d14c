package controller

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/client"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const (
	cronJob = `
apiVersion: batch/v1
kind: CronJob
metadata: {name: report, annotations: {wakeproxy.io/cronjobs: suspend}}
spec:
  schedule: "0 0 1 1 *"
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: report, image: lab}]}}}}`

	scaledObject = `
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: web}
spec: {scaleTargetRef: {name: web}, minReplicaCount: 1}`
)

func (n *tenant) awaitConditionOfWeb(condition string) {
	n.t.Helper()
	n.kubectl("", "wait", "--for=create", "--timeout=2m", "sleepgroup/web")
	n.kubectl("", "wait", "--for=condition="+condition, "--timeout=2m", "sleepgroup/web")
}

// sleepingWeb returns once the controller has no more to write.
func (n *tenant) sleepingWeb() {
	n.t.Helper()
	n.deploy("web")
	n.expose("web", optsIn...)
	lab.Eventually(n.t, func() error {
		s, err := n.CoreV1().Services(n.namespace).Get(n.t.Context(), "web", lab.Get)
		lab.Must(n.t, err)
		return lab.Equal("whether it is asleep", annotation.Parse(s.Annotations).State.Asleep(), true)
	})
}

// backUp returns the objects of some kinds as a backup keeps them, with no UID, status or cluster IP.
func (n *tenant) backUp(resources string) []unstructured.Unstructured {
	n.t.Helper()
	var backup unstructured.UnstructuredList
	lab.Must(n.t, backup.UnmarshalJSON([]byte(n.kubectl("", "get", resources, "-o", "json"))))
	for _, o := range backup.Items {
		annotations := o.GetAnnotations()
		o.Object["metadata"] = map[string]any{"name": o.GetName()}
		o.SetAnnotations(annotations)
		for _, field := range [][]string{{"status"}, {"spec", "clusterIP"}, {"spec", "clusterIPs"}} {
			unstructured.RemoveNestedField(o.Object, field...)
		}
	}
	return backup.Items
}

func (n *tenant) restore(backup []unstructured.Unstructured) {
	n.t.Helper()
	for _, o := range backup {
		n.kubectl(lab.JSON(&o), "apply", "--server-side", "-f", "-")
	}
}

var recordTests = map[string]func(*tenant){
	"kubectl shows the record, and waits for it": func(n *tenant) {
		n.sleepingWeb()
		n.awaitConditionOfWeb("Asleep")
		n.PutSlices(n.t, lab.Service{Name: "web", Namespace: n.namespace})
		n.kubectl("", "annotate", "--overwrite", "service/web", annotation.IdleAfter+"="+annotation.Never)
		n.awaitReplicas("web", 2)
		n.PutSlices(n.t, lab.Service{Name: "web", Namespace: n.namespace}.With("10.244.1.10"))
		n.awaitConditionOfWeb("Awake")
		table := strings.Join(strings.Fields(n.kubectl("", "get", "sleepgroups")), " ")
		lab.Must(n.t, lab.Has(table, "NAME PHASE LAST USE WAKES BLOCKER REASON web Awake 1 NeverSleeps it has wakeproxy.io/idle-after: never; remove that annotation"))
	},
	"the schema keeps every field": func(n *tenant) {
		var whole record.SleepGroup
		fillIn(reflect.ValueOf(&whole.Spec).Elem())
		fillIn(reflect.ValueOf(&whole.Status).Elem())
		whole.APIVersion, whole.Kind = record.Kind.ToAPIVersionAndKind()
		whole.Name, whole.Spec.Phase, whole.Status.Conditions[0].Status, whole.Status.Conditions[0].ObservedGeneration = "whole", record.Down, "True", 0
		var kept record.SleepGroup
		lab.Must(n.t, json.Unmarshal([]byte(n.kubectl(string(record.Encode(&whole)), "create", "--dry-run=server", "-o", "json", "-f", "-")), &kept))
		kept.ObjectMeta = whole.ObjectMeta
		lab.Must(n.t, lab.Equal("the record", string(record.Encode(&kept)), string(record.Encode(&whole))))
	},
	"a record that is deleted comes back with its counts": func(n *tenant) {
		n.sleepingWeb()
		n.kubectl("", "delete", "sleepgroup/web", "--wait=false")
		n.awaitConditionOfWeb("Asleep")
		n.kubectl("", "delete", "service/web")
		n.awaitReplicas("web", 2)
		n.kubectl("", "wait", "--for=delete", "--timeout=2m", "sleepgroup/web")
	},
	"a namespace that is restored from a backup sleeps on, and wakes with its counts": func(n *tenant) {
		n.sleepingWeb()
		restored := n.tenant(n.t)
		restored.restore(n.backUp("sleepgroups,services"))
		// Each kind has a watch of its own, so the controller could otherwise hear of the Deployment first.
		lab.Eventually(n.t, func() error {
			return lab.Has(restored.kubectl("", "get", "sleepgroup/web", "-o", "jsonpath={.status.services}"), `"web"`)
		})
		restored.restore(n.backUp("deployments"))
		restored.awaitStatus("web is asleep")
		restored.callForWeb()
		restored.awaitReplicas("web", 2)
	},
	"a workload that is restored before its Service wakes with its count, as nothing else could wake it": func(n *tenant) {
		n.sleepingWeb()
		restored := n.tenant(n.t)
		restored.restore(n.backUp("sleepgroups,deployments"))
		restored.awaitReplicas("web", 2)
		restored.restore(n.backUp("services"))
		restored.awaitStatus("web is awake", "no endpoint is ready")
		lab.Must(n.t, lab.Equal("the replicas", restored.replicas("web"), 2))
	},
	"a count above the limit gets a Warning, and a command does not cut it": func(n *tenant) {
		n.sleepingWeb()
		n.PutSlices(n.t, lab.Service{Name: "web", Namespace: n.namespace})
		strict, err := client.New(n.Config, workload.Limits{MaxWakeReplicas: 1})
		lab.Must(n.t, err)
		lab.Must(n.t, strict.Wake(n.t.Context(), []rules.Name{{Namespace: n.namespace, Name: "web"}}, client.Starting, func(rules.Name, client.Progress) {}))
		lab.Must(n.t, lab.Equal("the replicas", n.replicas("web"), 2))

		_, err = n.AppsV1().Deployments(n.namespace).Create(n.t.Context(), lab.Deployment("big", 0, nil), lab.Create)
		lab.Must(n.t, err)
		n.expose("big", annotation.Unidle, "true", annotation.IdledAt, "2026-01-01T00:00:00Z", annotation.PhaseKey, "waking", annotation.UnidleTargets, `[{"kind":"Deployment","name":"big","replicas":9}]`)
		n.AwaitEvent(n.t, n.namespace, "big", "WakeRefused", "deployment/big slept with 9 replicas, and was given only 5")
	},
	"an operator that resets the annotations is backed off from": func(n *tenant) {
		n.deploy("web")
		n.expose("web", annotation.Unidle, "true")
		var resets atomic.Int32
		changes, err := n.CoreV1().Services(n.namespace).Watch(n.t.Context(), metav1.ListOptions{})
		lab.Must(n.t, err)
		runDuring(n.t, "the operator", func(ctx context.Context) error {
			for e := range changes.ResultChan() {
				if s, ok := e.Object.(*corev1.Service); ok && s.Annotations[annotation.HoldChosen] != "" {
					resets.Add(1)
					if _, err := n.CoreV1().Services(n.namespace).Patch(ctx, "web", types.MergePatchType, []byte(`{"metadata":{"annotations":{"`+annotation.HoldChosen+`":null}}}`), metav1.PatchOptions{}); err != nil {
						return err
					}
				}
			}
			return nil
		})
		n.AwaitEvent(n.t, n.namespace, "web", "WritesUndone", "annotating Service web is undone again and again")
		n.awaitStatus("web is awake", "the controller backs off")
		lab.Must(n.t, lab.Equal("the number of resets", resets.Load(), 3))
	},
	"the metrics of a deleted namespace go": func(n *tenant) {
		series := func() (count int) {
			families, err := n.registry.Gather()
			lab.Must(n.t, err)
			return strings.Count(fmt.Sprint(families), `"`+n.namespace+`"`)
		}
		n.sleepingWeb()
		n.kubectl("", "delete", "service/web")
		n.awaitReplicas("web", 2)
		lab.Eventually(n.t, func() error { return lab.Equal("the number of the namespace's own series", series(), 3) })
		n.kubectl("", "delete", "namespace", n.namespace, "--wait=false")
		// No kube-controller-manager runs to do this.
		namespace, err := n.CoreV1().Namespaces().Get(n.t.Context(), n.namespace, lab.Get)
		lab.Must(n.t, err)
		namespace.Spec.Finalizers = nil
		_, err = n.CoreV1().Namespaces().Finalize(n.t.Context(), namespace, lab.Update)
		lab.Must(n.t, err)
		lab.Eventually(n.t, func() error { return lab.Equal("the number of series", series(), 0) })
	},
}

// fillIn gives every field a value that is not zero.
func fillIn(v reflect.Value) {
	switch target := v.Addr().Interface().(type) {
	case *time.Time:
		*target = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	case *netip.Addr:
		*target = netip.MustParseAddr("10.0.0.1")
	case *map[string]string:
		*target = map[string]string{"key": "text"}
	default:
		switch v.Kind() {
		case reflect.Struct:
			for _, field := range v.Fields() {
				fillIn(field)
			}
		case reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
			fillIn(v.Index(0))
		case reflect.String:
			v.SetString("text")
		case reflect.Bool:
			v.SetBool(true)
		default:
			v.SetInt(1)
		}
	}
}

// testStalledLeader has a leader stall with its first request to stop each kind on its way. Another wakes the
// groups, and then those requests arrive.
func testStalledLeader(t *testing.T, c *cluster) {
	var stalled, answered sync.WaitGroup
	var refused atomic.Int32
	var stalls sync.Map
	goOn := make(chan struct{})
	config := c.controllerConfig(t)
	config.Host = c.Intercept(t, func(w http.ResponseWriter, r *http.Request, pass func()) {
		namespace, _, _ := strings.Cut(r.URL.Path[strings.Index(r.URL.Path, "/namespaces/")+len("/namespaces/"):], "/")
		switch path, _ := stalls.Load(namespace); {
		case r.Method == http.MethodPatch && path != nil && path != "" && strings.HasSuffix(r.URL.Path, path.(string)):
			stalls.Store(namespace, "")
			stalled.Done()
			<-goOn
			pass()
			answered.Done()
		case path == "" && r.Method != http.MethodGet:
			<-r.Context().Done()
		default:
			pass()
		}
	})
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return conflictCounter{next, &refused} })

	var tenants []*tenant
	for path, extra := range map[string]string{"/deployments/web/scale": "", "/cronjobs/report": cronJob, "/scaledobjects/web": scaledObject} {
		n := c.tenant(t)
		n.deploy("web")
		n.expose("web")
		if extra != "" {
			n.kubectl(extra, "apply", "-f", "-")
		}
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.Together+"=true", annotation.IdleAfter+"=10s")
		stalls.Store(n.namespace, path)
		stalled.Add(1)
		answered.Add(1)
		tenants = append(tenants, n)
	}
	c.startControllerWith(t, config)
	stalled.Wait()
	for _, n := range tenants {
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.Awake+"=Mon-Sun 00:00-24:00 UTC")
	}
	c.startController(t)
	for _, n := range tenants {
		n.awaitStatus("is awake")
	}
	close(goOn)
	answered.Wait()
	lab.Eventually(t, func() error {
		return lab.Equal("the number of late requests that were refused", int(refused.Load()), len(tenants))
	})
	for _, n := range tenants {
		n.checkNeverScaled("web")
		lab.Eventually(t, func() error {
			objects := n.kubectl("", "get", "cronjobs,scaledobjects", "-o", "json")
			return lab.Equal("whether something is paused or marked", strings.Contains(objects, "paused") || strings.Contains(objects, `"suspend": true`), false)
		})
	}
}

// A conflictCounter counts the patches of workloads that the API server refuses as outdated.
type conflictCounter struct {
	next  http.RoundTripper
	count *atomic.Int32
}

func (c conflictCounter) RoundTrip(r *http.Request) (*http.Response, error) {
	reply, err := c.next.RoundTrip(r)
	if err == nil && r.Method == http.MethodPatch && strings.HasPrefix(r.URL.Path, "/apis/") && reply.StatusCode == http.StatusConflict {
		c.count.Add(1)
	}
	return reply, err
}
