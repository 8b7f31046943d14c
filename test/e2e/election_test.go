package e2e

import (
	"context"
	"fmt"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestTheControllerMakesItsLeaseOrSaysWhyNot(t *testing.T) {
	t.Parallel()
	c, local := lab.NewCluster(t), lab.Client{Host: lab.Self()}
	c.Deploy(t)
	kubectl := func(args ...string) string { return c.Kubectl(t, "", append(args, "-n", "kube-system")...) }
	allow := func(verbs string) {
		kubectl("patch", "role", "wakeproxy-controller", "--type=json", "-p", `[{"op":"replace","path":"/rules/0/verbs","value":`+verbs+`}]`)
	}
	allow(`["get","update"]`)
	kubectl("delete", "lease", "wakeproxy-controller")
	var addresses []string
	for range 2 {
		_, address := c.StartController(t, c.Config.Host)
		addresses = append(addresses, address)
		lab.Eventually(t, func() error {
			return lab.Has(local.Get(address+"/readyz").Body, "forbidden", "apply deploy/controller")
		})
		lab.Must(t, local.Get(address+"/readyz").Is(503))
		lab.Must(t, local.Get(address+"/livez").Is(200))
	}

	c.Deploy(t)
	leaders := func() (count float64) {
		for _, address := range addresses {
			count += max(0, local.Get(address+"/metrics").Metric("wakeproxy_controller_leader"))
		}
		return count
	}
	lab.Eventually(t, func() error { return lab.Equal("the number of leaders", leaders(), 1) })
	for _, address := range addresses {
		lab.Eventually(t, func() error { return local.Get(address + "/readyz").Is(200) })
	}

	kubectl("delete", "lease", "wakeproxy-controller", "--wait=false")
	lab.Eventually(t, func() error {
		_, err := c.CoordinationV1().Leases("kube-system").Get(context.Background(), "wakeproxy-controller", lab.Get)
		return err
	})
	lab.Eventually(t, func() error { return lab.Equal("the number of leaders", leaders(), 1) })

	// The right to create is for that one name.
	config := rest.AnonymousClientConfig(c.Config)
	config.BearerToken = c.AccountToken(t, "wakeproxy-controller")
	leases := kubernetes.NewForConfigOrDie(config).CoordinationV1().Leases("kube-system")
	another := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "kube-scheduler"}}
	_, byPost := leases.Create(context.Background(), another, lab.Create)
	_, byPut := leases.Update(context.Background(), another, lab.Update)
	lab.Must(t, lab.Equal("whether another Lease is forbidden", fmt.Sprint(apierrors.IsForbidden(byPost), apierrors.IsForbidden(byPut)), "true true"))
}
