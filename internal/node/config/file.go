package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	logsapi "k8s.io/component-base/logs/api/v1"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/files/document"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

// The first two are kube-proxy's. The others take their place beside it.
const (
	healthzPort, metricsPort             = 10256, 10249
	besideHealthzPort, besideMetricsPort = 10278, 10279
)

var fileType = metav1.TypeMeta{APIVersion: kubeproxy.SchemeGroupVersion.String(), Kind: "KubeProxyConfiguration"}

// applyDefaults fills in zero values, which is what kubeadm writes for a default. The fields where
// zero means something are pointers.
func applyDefaults(p *kubeproxy.KubeProxyConfiguration) {
	p.TypeMeta = fileType
	p.BindAddress = cmp.Or(p.BindAddress, "0.0.0.0")
	anywhere := "0.0.0.0"
	loopback := "127.0.0.1"
	if strings.Contains(p.BindAddress, ":") {
		anywhere = "[::]"
		loopback = "[::1]"
	}
	p.HealthzBindAddress = cmp.Or(p.HealthzBindAddress, fmt.Sprint(anywhere, ":", healthzPort))
	p.MetricsBindAddress = cmp.Or(p.MetricsBindAddress, fmt.Sprint(loopback, ":", metricsPort))
	p.DetectLocalMode = cmp.Or(p.DetectLocalMode, kubeproxy.LocalMode(plan.ByClusterCIDR))
	p.OOMScoreAdj = cmp.Or(p.OOMScoreAdj, new(int32(-999)))
	p.ConfigSyncPeriod.Duration = cmp.Or(p.ConfigSyncPeriod.Duration, 15*time.Minute)

	client := &p.ClientConnection
	client.QPS = cmp.Or(client.QPS, 5)
	client.Burst = cmp.Or(client.Burst, 10)
	client.ContentType = cmp.Or(client.ContentType, runtime.ContentTypeProtobuf)

	c := &p.Conntrack
	c.MaxPerCore = cmp.Or(c.MaxPerCore, new(int32(32768)))
	c.Min = cmp.Or(c.Min, new(int32(131072)))
	c.TCPEstablishedTimeout = cmp.Or(c.TCPEstablishedTimeout, &metav1.Duration{Duration: 24 * time.Hour})
	c.TCPCloseWaitTimeout = cmp.Or(c.TCPCloseWaitTimeout, &metav1.Duration{Duration: time.Hour})

	const syncPeriod, masqueradeBit = 30 * time.Second, int32(14)
	ipt := &p.IPTables
	nft := &p.NFTables
	ipt.MasqueradeBit = cmp.Or(ipt.MasqueradeBit, new(masqueradeBit))
	nft.MasqueradeBit = cmp.Or(nft.MasqueradeBit, new(masqueradeBit))
	ipt.SyncPeriod.Duration = cmp.Or(ipt.SyncPeriod.Duration, syncPeriod)
	nft.SyncPeriod.Duration = cmp.Or(nft.SyncPeriod.Duration, syncPeriod)
	p.IPVS.SyncPeriod.Duration = cmp.Or(p.IPVS.SyncPeriod.Duration, syncPeriod)
	ipt.LocalhostNodePorts = cmp.Or(ipt.LocalhostNodePorts, new(true))
	logsapi.SetRecommendedLoggingConfiguration(&p.Logging)
}

func readFile(path string) (*kubeproxy.KubeProxyConfiguration, []error, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, errors.Unwrap(err)
	}
	defer file.Close()
	data, err := document.Read(file)
	if err != nil {
		return nil, nil, err
	}
	documents, err := document.Split(data)
	if err != nil {
		return nil, nil, err
	}
	if len(documents) == 0 {
		return nil, nil, fmt.Errorf("it is empty; want a %s", fileType.Kind)
	}
	p := &kubeproxy.KubeProxyConfiguration{}
	warnings, err := document.Decode(documents[0].JSON, p)
	if p.TypeMeta != fileType && err == nil {
		err = fmt.Errorf("it has apiVersion %q and kind %q; want %s and %s", p.APIVersion, p.Kind, fileType.APIVersion, fileType.Kind)
	}
	// kube-proxy starts with both of these, so a change of image must not fail on them.
	if documents[0].Repeated != nil {
		warnings = append(warnings, fmt.Errorf("%w; the last one counts", documents[0].Repeated))
	}
	if len(documents) > 1 {
		warnings = append(warnings, fmt.Errorf("all from line %d on is ignored", documents[1].Line))
	}
	applyDefaults(p)
	return p, warnings, err
}

// Write saves the configuration as a file that --config reads.
func (c *Config) Write(path string) error {
	text, err := yaml.Marshal(c.EffectiveWith(c.PreferredMode())) // in a file, no mode would mean iptables
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o644)
}
