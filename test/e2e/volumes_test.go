package e2e

import (
	"net/http"
	"strings"
	"sync"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// statefulSet makes one whose pods each have a claim, and waits for them.
func (n *tenant) statefulSet(name string, replicas int32) {
	d := lab.Deployment(name, replicas, nil)
	claim := corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "data"}}
	claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	_, err := n.AppsV1().StatefulSets(n.namespace).Create(n.ctx, &appsv1.StatefulSet{
		ObjectMeta: d.ObjectMeta,
		Spec: appsv1.StatefulSetSpec{
			Replicas: d.Spec.Replicas, Selector: d.Spec.Selector, Template: d.Spec.Template, ServiceName: "peers",
			VolumeClaimTemplates: []corev1.PersistentVolumeClaim{claim},
		},
	}, lab.Create)
	lab.Must(n.t, err)
	n.awaitPods(name, int(replicas))
}

func (n *tenant) deleteVolumesWhenScaled(name string) error {
	patch := []byte(`{"spec":{"persistentVolumeClaimRetentionPolicy":{"whenScaled":"Delete"}}}`)
	_, err := n.AppsV1().StatefulSets(n.namespace).Patch(n.ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// awaitVolumesSpared waits for the refusal, and checks that the pods are those that were there.
func (n *tenant) awaitVolumesSpared(name string, pod types.UID) {
	n.t.Helper()
	n.AwaitEvent(n.t, n.namespace, name, "SleepRefused", "statefulset/"+name, "would delete its volumes")
	n.awaitAwake(name)
	n.awaitStatus("awake", "would delete its volumes")
	n.awaitPods(name, 1)
	lab.Must(n.t, lab.Equal("the pod", n.pods(name)[0].UID, pod))
	claim, err := n.CoreV1().PersistentVolumeClaims(n.namespace).Get(n.ctx, "data-"+name+"-0", lab.Get)
	lab.Must(n.t, err)
	lab.Must(n.t, lab.Equal("when the claim was deleted", claim.DeletionTimestamp, nil))
}

func TestASleepNeverDeletesVolumes(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	// The policy changes at the last moment: while the request to scale is on its way.
	var beforeScaling sync.Map
	w.StartController(t, w.Intercept(t, func(_ http.ResponseWriter, r *http.Request, pass func()) {
		if isStep(r) && strings.HasSuffix(r.URL.Path, "/scale") {
			if edit, found := beforeScaling.LoadAndDelete(r.URL.Path); found {
				edit.(func())()
			}
		}
		pass()
	}), "--leader-elect=false")

	requested := []string{unidle, "true", annotation.PhaseKey, string(annotation.Requested)}
	var wg sync.WaitGroup
	for name, c := range map[string]struct {
		selects     string
		annotations []string
		late        bool
	}{
		"by its selector":              {"db", sleepsAlone, false},
		"as a target":                  {"none", append(sleepsAlone, annotation.Targets, "statefulset/db"), false},
		"by hand":                      {"db", requested, false},
		"changed as it settles":        {"db", sleepsAlone, true},
		"changed as it sleeps by hand": {"db", requested, true},
	} {
		wg.Go(func() {
			t.Run(name, func(t *testing.T) {
				n := w.tenant(t)
				n.statefulSet("db", 1)
				pod := n.pods("db")[0].UID
				edit := func() {
					if err := n.deleteVolumesWhenScaled("db"); err != nil {
						t.Error(err)
					}
				}
				if c.late {
					beforeScaling.Store("/apis/apps/v1/namespaces/"+n.namespace+"/statefulsets/db/scale", edit)
				} else {
					edit()
				}
				n.service("db", c.selects, c.annotations...)
				n.awaitVolumesSpared("db", pod)
				fails(t, lab.Self(), lab.Command{Args: n.command("idle", "db")}, "would delete its volumes")
			})
		})
	}
	wg.Wait()
}
