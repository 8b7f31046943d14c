package cluster

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// ConfigMap is the one in kube-system into which the chart writes its values. No tenant can change it there.
const ConfigMap = "wakeproxy-controller"

// A Config is what that ConfigMap says.
type Config struct {
	Catalog  workload.Catalog
	Defaults group.ChartDefaults
	// CatalogErr and DefaultsErr say what is wrong with each.
	CatalogErr, DefaultsErr error
	// Forbidden is set if the caller may not read it. The Catalog is then the shipped one, as it is before an install.
	Forbidden bool
}

// ReadConfig fails only if the API server does not answer.
func (a *API) ReadConfig(ctx context.Context) (c Config, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	kinds := workload.ShippedKinds
	switch own, err := a.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, ConfigMap, metav1.GetOptions{}); {
	case err == nil:
		kinds = []byte(own.Data["kinds.yaml"])
		c.Defaults, c.DefaultsErr = group.ReadChartDefaults([]byte(own.Data["namespace-defaults.yaml"]))
	case apierrors.IsForbidden(err):
		c.Forbidden = true
	case !apierrors.IsNotFound(err):
		return c, err
	}
	c.Catalog, c.CatalogErr = workload.ReadCatalog(kinds)
	return c, nil
}
