package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// KubeProxyMetrics is where kube-proxy serves /configz, unless it is told otherwise.
var KubeProxyMetrics = netip.AddrPortFrom(rules.IPv4.Localhost(), metricsPort)

func (r *resolver) checkBeside() {
	s := &r.Settings
	if !s.BesideKubeProxy {
		return
	}
	const want = "none with --beside-kube-proxy"
	r.check(s.ProxyName == "", "service-proxy-name", s.ProxyName, want)
	r.check(r.balance == "", "balance", r.balance, want)
	r.check(!s.CountConnections, "service-metrics", s.CountConnections, want)
	r.check(r.Manifests == "", "manifests", r.Manifests, want)
	r.check(s.Unidle != plan.UnidleOff, "unidle", s.Unidle, "annotated or all with --beside-kube-proxy, which does nothing but hold")
}

// runningConfig is the part of kube-proxy's /configz that decides its rules. That page has had the fields of the
// configuration file, under names that differ only in case, and has had some of them in other places.
type runningConfig struct {
	FeatureGates       map[string]bool
	Mode               kubeproxy.ProxyMode
	NodePortAddresses  []string
	IPTables, NFTables masquerading
	Linux              masquerading
	ClusterCIDR        string
	DetectLocalMode    kubeproxy.LocalMode
	DetectLocal        struct {
		kubeproxy.DetectLocalConfiguration
		ClusterCIDRs []string
	}
}

type masquerading struct {
	MasqueradeAll bool
	MasqueradeBit *int32
}

// SettingsLike returns c's settings, with those that decide how a Service is served taken from kube-proxy's /configz.
func (c *Config) SettingsLike(configz []byte) (plan.Settings, error) {
	var page map[string]runningConfig
	if err := json.Unmarshal(configz, &page); err != nil {
		return plan.Settings{}, err
	}
	theirs, found := page[kubeproxy.GroupName]
	if !found {
		return plan.Settings{}, fmt.Errorf("it has no %s", kubeproxy.GroupName)
	}
	p := &kubeproxy.KubeProxyConfiguration{
		FeatureGates:      theirs.FeatureGates,
		Mode:              cmp.Or(theirs.Mode, kubeproxy.ProxyMode(IPTables)),
		NodePortAddresses: theirs.NodePortAddresses,
		ClusterCIDR:       cmp.Or(theirs.ClusterCIDR, strings.Join(theirs.DetectLocal.ClusterCIDRs, ",")),
		DetectLocalMode:   theirs.DetectLocalMode,
		DetectLocal:       theirs.DetectLocal.DetectLocalConfiguration,
	}
	p.IPTables.MasqueradeAll = theirs.IPTables.MasqueradeAll || theirs.Linux.MasqueradeAll
	p.NFTables.MasqueradeAll = theirs.NFTables.MasqueradeAll || theirs.Linux.MasqueradeAll
	p.IPTables.MasqueradeBit = theirs.IPTables.MasqueradeBit
	p.NFTables.MasqueradeBit = theirs.NFTables.MasqueradeBit
	applyDefaults(p)

	own := c.Settings
	r := &resolver{Flags: NewFlags()}
	r.Effective = p
	r.Settings = plan.Settings{
		NodeName: own.NodeName, NodeIP: own.NodeIP, BesideKubeProxy: own.BesideKubeProxy, Unidle: own.Unidle, UnidlerPort: own.UnidlerPort,
	}
	r.resolveNodePorts()
	r.resolveGates()
	r.resolveMode()
	r.resolveIPVS()
	r.resolveDetector()
	return r.Settings, errors.Join(r.faults...)
}
