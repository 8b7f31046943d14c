package e2e

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const scaledObject = `
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: web}
spec:
  scaleTargetRef: {name: web}
  minReplicaCount: %d
  triggers: [{type: %s}]`

// A standIn does to the Deployment web what KEDA would, with no cooldown.
type standIn struct {
	// hasMessage is its trigger.
	hasMessage atomic.Bool
	scaledUp   atomic.Int32
	stop       func()
}

func (k *standIn) wantedReplicas(o *unstructured.Unstructured, now int32) int32 {
	least, _, _ := unstructured.NestedInt64(o.Object, "spec", "minReplicaCount")
	_, idlesAtZero, _ := unstructured.NestedInt64(o.Object, "spec", "idleReplicaCount")
	active := k.hasMessage.Load() || o.GetAnnotations()[workload.ForceActivation] == "true"
	if o.GetAnnotations()[workload.PausedReplicas] == "0" || !active && (least == 0 || idlesAtZero) {
		return 0
	}
	return max(1, now)
}

func (n *tenant) standInForKEDA(least int, trigger string) *standIn {
	n.Kubectl(n.t, lab.KEDADefinition, "apply", "--server-side", "-f", "-")
	n.kubectl("wait", "--for=condition=Established", "crd/scaledobjects.keda.sh")
	n.apply(fmt.Sprintf(scaledObject, least, trigger))
	objects := dynamic.NewForConfigOrDie(n.Config).Resource(schema.GroupVersionResource{Group: "keda.sh", Version: "v1alpha1", Resource: "scaledobjects"}).Namespace(n.namespace)
	deployments, k := n.AppsV1().Deployments(n.namespace), &standIn{}
	k.hasMessage.Store(trigger != "cpu")
	ctx, cancel := context.WithCancel(n.ctx)
	var operator sync.WaitGroup
	k.stop = func() {
		cancel()
		operator.Wait()
	}
	n.t.Cleanup(k.stop)
	operator.Go(func() {
		for shown := ""; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			if status := fmt.Sprintf(`{"status":{"triggersActivity":{"s0":{"isActive":%v}}}}`, k.hasMessage.Load()); status != shown {
				if _, err := objects.Patch(ctx, "web", types.MergePatchType, []byte(status), metav1.PatchOptions{}, "status"); err == nil {
					shown = status
				}
			}
			scale, err1 := deployments.GetScale(ctx, "web", lab.Get)
			o, err2 := objects.Get(ctx, "web", lab.Get)
			if err1 != nil || err2 != nil || k.wantedReplicas(o, scale.Spec.Replicas) == scale.Spec.Replicas {
				continue
			}
			want := k.wantedReplicas(o, scale.Spec.Replicas)
			patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"replicas":%d}}`, scale.ResourceVersion, want)
			if _, err := deployments.Patch(ctx, "web", types.MergePatchType, patch, metav1.PatchOptions{}, "scale"); err == nil && want > 0 {
				k.scaledUp.Add(1)
			}
		}
	})
	return k
}

func (n *tenant) annotationOfScaler(key string) string {
	return n.kubectl("get", "scaledobject/web", "-o", "jsonpath={.metadata.annotations."+strings.ReplaceAll(key, ".", `\.`)+"}")
}

// awaitScalerKnown is needed because KEDA is installed while the controller runs. It then shortens the idle time.
func (n *tenant) awaitScalerKnown() {
	n.kubectl("annotate", "scaledobject/web", annotation.Fence+"=stale")
	lab.Eventually(n.t, func() error { return lab.Equal("a stale mark", n.annotationOfScaler(annotation.Fence), "") })
	n.setIdleAfter("web", idleAfter)
}

func testKEDAByCPU(n *tenant) {
	address := n.app("web", 3, annotation.IdleAfter, "1h")
	keda := n.standInForKEDA(1, "cpu")
	n.awaitScalerKnown()
	n.awaitAsleep("web", "web")
	n.awaitNoEndpoints("web")
	lab.Must(n.t, lab.Equal("the count that KEDA is paused at", n.annotationOfScaler(workload.PausedReplicas), "0"))
	lab.Must(n.t, lab.Equal("how often KEDA undid the sleep", keda.scaledUp.Load(), 0))

	n.setIdleAfter("web", time.Hour)
	n.connect(address)
	n.awaitAwake("web")
	lab.Must(n.t, lab.Equal("the count that KEDA is paused at", n.annotationOfScaler(workload.PausedReplicas), ""))
}

// testKEDAByQueue takes the minReplicaCount.
func testKEDAByQueue(n *tenant, least int) {
	address := n.app("web", 1, annotation.IdleAfter, "1h")
	keda := n.standInForKEDA(least, "rabbitmq")
	n.awaitScalerKnown()
	n.awaitStatus("scaledobject/web wants pods")
	keda.hasMessage.Store(false)
	n.awaitAsleep("web", "web")
	n.awaitNoEndpoints("web")
	lab.Must(n.t, lab.Equal("the count that KEDA is paused at", n.annotationOfScaler(workload.PausedReplicas), ""))

	// One connection outlasts the idle time, though the trigger is quiet.
	conn := dial(n.t, n.Pod(), lab.TCP, lab.At(address))
	lab.Must(n.t, lab.Greeting(conn).Is(lab.Answered))
	n.staysUp("web")
	lab.Must(n.t, lab.Ping(conn))
	lab.Must(n.t, conn.Close())
	n.awaitAsleep("web", "web")

	keda.hasMessage.Store(true)
	n.AwaitEvent(n.t, n.namespace, "web", "Awake", "scaledobject/web has started deployment/web")
}
