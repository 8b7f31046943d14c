package e2e

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
  triggers: [{type: cpu, metricType: Utilization, metadata: {value: "50"}}]`

// standInForKEDA keeps the Deployment web at zero while it is paused, and otherwise above. stop returns how often it
// has had to scale it up.
func (n *tenant) standInForKEDA() (stop func() int) {
	objects := dynamic.NewForConfigOrDie(n.Config).Resource(schema.GroupVersionResource{Group: "keda.sh", Version: "v1alpha1", Resource: "scaledobjects"}).Namespace(n.namespace)
	deployments := n.AppsV1().Deployments(n.namespace)
	ctx, cancel := context.WithCancel(n.ctx)
	n.t.Cleanup(cancel)
	scaledUp := 0
	var operator sync.WaitGroup
	operator.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			scale, err1 := deployments.GetScale(ctx, "web", lab.Get)
			o, err2 := objects.Get(ctx, "web", lab.Get)
			if err1 != nil || err2 != nil {
				continue
			}
			want := max(1, scale.Spec.Replicas)
			if o.GetAnnotations()["autoscaling.keda.sh/paused-replicas"] == "0" {
				want = 0
			}
			if want == scale.Spec.Replicas {
				continue
			}
			patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"replicas":%d}}`, scale.ResourceVersion, want)
			if _, err := deployments.Patch(ctx, "web", types.MergePatchType, patch, metav1.PatchOptions{}, "scale"); err == nil && want > 0 {
				scaledUp++
			}
		}
	})
	return func() int {
		cancel()
		operator.Wait()
		return scaledUp
	}
}

// KEDA is installed while the controller runs.
func testKEDA(n *tenant) {
	n.Kubectl(n.t, lab.KEDADefinition, "apply", "-f", "-")
	n.kubectl("wait", "--for=condition=Established", "crd/scaledobjects.keda.sh")
	n.apply(fmt.Sprintf(scaledObject, 0))
	address := n.app("web", 3, annotation.IdleAfter, "1h")
	n.AwaitEvent(n.t, n.namespace, "web", "SleepRefused", "scaledobject/web scales deployment/web to zero by itself")
	n.apply(fmt.Sprintf(scaledObject, 1))
	paused := func() string {
		return n.kubectl("get", "scaledobject/web", "-o", `jsonpath={.metadata.annotations.autoscaling\.keda\.sh/paused-replicas}`)
	}

	stop := n.standInForKEDA()
	n.annotate("web", annotation.IdleAfter+"=10s")
	n.awaitAsleep("web", "web")
	n.awaitNoEndpoints("web")
	lab.Must(n.t, lab.Equal("the count that KEDA is paused at", paused(), "0"))
	lab.Must(n.t, lab.Equal("how often KEDA undid the sleep", stop(), 0))

	defer n.standInForKEDA()()
	n.connect(address)
	n.awaitAwake("web")
	lab.Must(n.t, lab.Equal("the count that KEDA is paused at", paused(), ""))
	n.staysUp("web")

	n.kubectl("annotate", "scaledobject/web", annotation.PausedForSleep+"=true", workload.PausedReplicas+"=3")
	lab.Eventually(n.t, func() error {
		object := n.kubectl("get", "scaledobject/web", "-o", "json")
		return lab.Equal("whether its owner's pause has our mark", strings.Contains(object, annotation.PausedForSleep), false)
	})
	lab.Must(n.t, lab.Equal("the count that KEDA is paused at", paused(), "3"))
}
