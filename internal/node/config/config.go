// Package config reads kube-proxy's flags and configuration file, and wakeproxy's own flags, into
// one checked value. It must not act on it.
package config

import (
	"cmp"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	logsapi "k8s.io/component-base/logs/api/v1"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

// A Mode is a back end, by kube-proxy's name for it.
type Mode string

// The modes.
const (
	NFTables Mode = "nftables"
	IPTables Mode = "iptables"
	// IPVS is only ever kube-proxy's. An agent that is given it chooses its back end.
	IPVS Mode = "ipvs"
)

// Config is everything that the agent is told.
type Config struct {
	// Mode is empty if the agent is to choose.
	Mode Mode
	// Settings lacks the facts about the host.
	Settings plan.Settings

	// File is the configuration file, if there is one.
	File       string
	Manifests  string
	Kubeconfig string
	Master     string
	QPS        float32
	Burst      int

	SyncPeriod, MinSyncPeriod time.Duration
	Conntrack                 conntrack.Settings
	OOMScoreAdj               int

	// Healthz and Metrics are invalid if that server is off.
	Healthz, Metrics netip.AddrPort
	HardFail         bool
	Profiling        bool
	Logging          *logsapi.LoggingConfiguration

	Hold Hold
	IPVS IPVSSettings

	// Effective is the configuration in kube-proxy's form, for /configz and --write-config-to.
	Effective *kubeproxy.KubeProxyConfiguration
	// FlagValues has every flag, for /flagz.
	FlagValues map[string]string
	// Warnings are for the log, once it is set up.
	Warnings []string
}

// PreferredMode returns the mode that the agent has on a host which can do both.
func (c *Config) PreferredMode() Mode { return cmp.Or(c.Mode, NFTables) }

// EffectiveWith returns Effective for an agent that has a back end. The mode IPVS stays, as other fields depend on it.
func (c *Config) EffectiveWith(mode Mode) *kubeproxy.KubeProxyConfiguration {
	p := c.Effective.DeepCopy()
	if !c.Settings.AsIPVS {
		p.Mode = kubeproxy.ProxyMode(mode)
	}
	return p
}

// Hold is the bounds and times of the unidler.
type Hold struct {
	// PerNode is 0 to derive it from the descriptor limit.
	PerService, PerNode           int
	BytesPerService, BytesPerNode resource.QuantityValue
	Drain                         time.Duration
	ReportInterval                time.Duration
}
