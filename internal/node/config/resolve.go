package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A resolver checks the flags, or the file that replaces them, and collects every fault.
type resolver struct {
	*Flags
	Config
	faults []error
}

// Resolve returns the configuration that the parsed flags call for.
func (f *Flags) Resolve(fs *pflag.FlagSet) (*Config, error) {
	r := &resolver{Flags: f, Config: f.own}
	r.Effective = f.proxy.DeepCopy()
	if r.File == "" {
		ipt := &r.Effective.IPTables
		nft := &r.Effective.NFTables
		nft.MasqueradeAll = ipt.MasqueradeAll
		nft.MasqueradeBit = ipt.MasqueradeBit
		nft.SyncPeriod = ipt.SyncPeriod
		nft.MinSyncPeriod = ipt.MinSyncPeriod
	} else if err := r.useFile(fs); err != nil {
		return nil, fmt.Errorf("%s: %w", r.File, err)
	}
	fs.Visit(func(flag *pflag.Flag) {
		if _, inFile := f.fieldOf[flag.Name]; inFile && r.File != "" {
			r.Warnings = append(r.Warnings, fmt.Sprintf("--%s is ignored, as there is a configuration file", flag.Name))
		} else if slices.Contains(ignoredFlags, flag.Name) || flag.Name == ignoredSwitch {
			r.Warnings = append(r.Warnings, fmt.Sprintf("--%s means nothing to wakeproxy, and is ignored", flag.Name))
		}
	})
	r.FlagValues = map[string]string{}
	fs.VisitAll(func(flag *pflag.Flag) { r.FlagValues[flag.Name] = flag.Value.String() })
	r.resolveNode()
	r.resolveNodePorts()
	r.resolveGates()
	r.resolveMode()
	r.resolveIPVS()
	r.resolveBalance()
	r.resolveDetector()
	r.resolveProcess(fs)
	r.resolveConntrack()
	r.resolveHold()
	r.checkBeside()
	return &r.Config, errors.Join(r.faults...)
}

func (r *resolver) useFile(fs *pflag.FlagSet) error {
	p, warnings, err := readFile(r.File)
	if err != nil {
		return err
	}
	for _, w := range warnings {
		r.Warnings = append(r.Warnings, fmt.Sprintf("%s: %v", r.File, w))
	}
	if p.Mode == "" {
		p.Mode = kubeproxy.ProxyMode(IPTables)
		r.Warnings = append(r.Warnings, r.File+" sets no mode, which means iptables; mode: nftables is much faster")
	}
	flags := r.proxy.Logging
	for name, override := range map[string]func(){
		"v":                   func() { p.Logging.Verbosity = flags.Verbosity },
		"vmodule":             func() { p.Logging.VModule = flags.VModule },
		"logging-format":      func() { p.Logging.Format = flags.Format },
		"log-flush-frequency": func() { p.Logging.FlushFrequency = flags.FlushFrequency },
	} {
		if fs.Changed(name) {
			override()
		}
	}
	// kubeadm writes false for the default, so only the flag can turn this off.
	p.Conntrack.TCPBeLiberal = p.Conntrack.TCPBeLiberal || r.proxy.Conntrack.TCPBeLiberal
	r.Effective = p
	return nil
}

// check notes a fault unless ok. It names the flag, or with a file the field that replaces it.
func (r *resolver) check(ok bool, flag string, value any, want string) {
	if ok {
		return
	}
	where := "--" + flag
	if field := r.fieldOf[flag]; field != "" && r.File != "" {
		if field == "masqueradeBit" && r.Settings.AsIPVS {
			field = "iptables." + field
		} else if slices.Contains([]string{"masqueradeBit", "syncPeriod", "minSyncPeriod"}, field) {
			field = string(r.Effective.Mode) + "." + field
		}
		where = r.File + ": " + field
	}
	r.faults = append(r.faults, fmt.Errorf("%s is %.200q; want %s", where, fmt.Sprint(value), want))
}

func (r *resolver) resolveNode() {
	p := r.Effective
	s := &r.Settings
	p.HostnameOverride = cmp.Or(r.hostname, p.HostnameOverride)
	hostname, _ := os.Hostname() // an empty name is caught below
	s.NodeName = strings.ToLower(strings.TrimSpace(cmp.Or(p.HostnameOverride, hostname)))
	r.check(s.NodeName != "", "hostname-override", p.HostnameOverride, "the name of this Node")

	ip, err := netip.ParseAddr(cmp.Or(p.BindAddress, "0.0.0.0"))
	r.check(err == nil, "bind-address", p.BindAddress, "an IP address")
	if !ip.IsUnspecified() {
		s.NodeIP = ip.Unmap()
	}
	r.check(len(validation.IsValidLabelValue(s.ProxyName)) == 0, "service-proxy-name", s.ProxyName, "a label's value")
}

func (r *resolver) resolveNodePorts() {
	s := &r.Settings
	for _, text := range r.Effective.NodePortAddresses {
		switch strings.TrimSpace(text) {
		case "primary":
			s.PrimaryNodePorts = true
		case "localhost":
			s.NodePortCIDRs = append(s.NodePortCIDRs, rules.IPv4.Loopback(), rules.IPv6.Loopback())
		case "all":
			s.NodePortCIDRs = append(s.NodePortCIDRs, everyAddress()...)
		default:
			cidr, ok := apiaddr.ParseCIDR(text)
			r.check(ok, "nodeport-addresses", text, "CIDRs, primary, localhost or all")
			s.NodePortCIDRs = append(s.NodePortCIDRs, cidr)
		}
	}
}

func everyAddress() []netip.Prefix {
	return []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
}

func (r *resolver) resolveMode() {
	p := r.Effective
	s := &r.Settings
	if p.Mode == "" && process.AsKubeProxy() {
		p.Mode = kubeproxy.ProxyMode(IPTables)
		r.Warnings = append(r.Warnings, "no mode is given, which under the name kube-proxy means iptables; --proxy-mode=nftables is much faster")
	}
	r.Mode = Mode(p.Mode)
	s.LocalhostNodePorts = *p.IPTables.LocalhostNodePorts
	r.check(slices.Contains([]Mode{"", NFTables, IPTables, IPVS}, r.Mode), "proxy-mode", p.Mode, "nftables, iptables or ipvs")

	section := p.NFTables
	if ipt := p.IPTables; r.Mode == IPTables || r.Mode == IPVS {
		section = kubeproxy.KubeProxyNFTablesConfiguration{MasqueradeBit: ipt.MasqueradeBit, MasqueradeAll: ipt.MasqueradeAll, SyncPeriod: ipt.SyncPeriod, MinSyncPeriod: ipt.MinSyncPeriod}
	}
	flagPrefix := "iptables"
	if r.Mode == IPVS {
		section.SyncPeriod = p.IPVS.SyncPeriod
		section.MinSyncPeriod = p.IPVS.MinSyncPeriod
		flagPrefix = "ipvs"
		r.Settings.AsIPVS = true
		r.Mode = ""
	}
	bit := *section.MasqueradeBit
	s.MasqueradeAll = section.MasqueradeAll
	s.MasqueradeBit = uint8(bit)
	r.SyncPeriod = section.SyncPeriod.Duration
	r.MinSyncPeriod = section.MinSyncPeriod.Duration
	r.check(0 <= bit && bit <= 31, "iptables-masquerade-bit", bit, "0 to 31")
	r.check(r.SyncPeriod > 0, flagPrefix+"-sync-period", r.SyncPeriod, "more than 0")
	r.check(0 <= r.MinSyncPeriod && r.MinSyncPeriod <= max(0, r.SyncPeriod), flagPrefix+"-min-sync-period", r.MinSyncPeriod, "from 0 to the sync period")
}

var interfaceName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,14}$`)

func (r *resolver) resolveDetector() {
	p := r.Effective
	s := &r.Settings
	if p.ClusterCIDR != "" {
		ok := true
		for text := range strings.SplitSeq(p.ClusterCIDR, ",") {
			cidr, valid := apiaddr.ParseCIDR(text)
			ok = ok && valid && !slices.ContainsFunc(s.ClusterCIDRs, func(c netip.Prefix) bool { return c.Addr().Is4() == cidr.Addr().Is4() })
			s.ClusterCIDRs = append(s.ClusterCIDRs, cidr)
		}
		r.check(ok, "cluster-cidr", p.ClusterCIDR, "the pods' CIDR, or one of each family with a comma between")
	}
	const want = "up to 15 letters, digits and _.@-"
	s.Detect = cmp.Or(plan.DetectMode(p.DetectLocalMode), plan.ByClusterCIDR)
	switch s.Detect {
	case plan.ByBridge:
		s.Interface = p.DetectLocal.BridgeInterface
		r.check(interfaceName.MatchString(s.Interface), "pod-bridge-interface", s.Interface, want)
	case plan.ByInterfacePrefix:
		s.Interface = p.DetectLocal.InterfaceNamePrefix
		r.check(interfaceName.MatchString(s.Interface), "pod-interface-name-prefix", s.Interface, want)
	case plan.ByClusterCIDR, plan.ByNodeCIDR:
	default:
		r.check(false, "detect-local-mode", s.Detect, "ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix")
	}
}

func (r *resolver) resolveProcess(fs *pflag.FlagSet) {
	p := r.Effective
	address := func(text *string, server string, port, standard, beside uint16) netip.AddrPort {
		if r.File != "" {
			port = standard
		}
		at, err := netip.ParseAddrPort(*text)
		if ip, ipErr := netip.ParseAddr(*text); ipErr == nil {
			at = netip.AddrPortFrom(ip, port)
			err = nil
		} else if r.File == "" && !fs.Changed(server+"-bind-address") {
			at = netip.AddrPortFrom(at.Addr(), port)
		}
		r.check(err == nil || *text == "", server+"-bind-address", *text, "an IP address, with or without a port")
		// Beside another proxy, the standard ports are that one's.
		if r.Settings.BesideKubeProxy && at.Port() == standard {
			at = netip.AddrPortFrom(at.Addr(), beside)
		}
		if !at.IsValid() || at.Port() == 0 || r.Settings.ProxyName != "" && at.Port() == standard {
			return netip.AddrPort{}
		}
		*text = at.String()
		return at
	}
	r.Healthz = address(&p.HealthzBindAddress, "healthz", r.healthzPort, healthzPort, besideHealthzPort)
	r.Metrics = address(&p.MetricsBindAddress, "metrics", r.metricsPort, metricsPort, besideMetricsPort)
	r.HardFail = p.BindAddressHardFail
	r.Profiling = p.EnableProfiling
	r.Logging = &p.Logging
	r.OOMScoreAdj = int(*p.OOMScoreAdj)
	r.Kubeconfig = p.ClientConnection.Kubeconfig
	r.QPS = p.ClientConnection.QPS
	r.Burst = int(p.ClientConnection.Burst)
	r.check(-1000 <= r.OOMScoreAdj && r.OOMScoreAdj <= 1000, "oom-score-adj", r.OOMScoreAdj, "-1000 to 1000")
	r.check(r.Burst >= 0, "kube-api-burst", r.Burst, "0 or more")
	r.check(r.Manifests == "" || r.Master == "" && !fs.Changed("kubeconfig"), "manifests", r.Manifests, "either it or a cluster (--kubeconfig, --master)")
}

// maxScaledConntrack is kube-proxy's cap, which keeps a machine with many CPUs from a table of gigabytes.
const maxScaledConntrack = 1 << 20

func (r *resolver) resolveConntrack() {
	c := r.Effective.Conntrack
	r.check(*c.MaxPerCore >= 0, "conntrack-max-per-core", *c.MaxPerCore, "0 or more")
	r.check(*c.Min >= 0, "conntrack-min", *c.Min, "0 or more")
	timeout := func(flag string, d time.Duration) time.Duration {
		r.check(d >= 0, flag, d, "0 or more")
		return d
	}
	r.Conntrack = conntrack.Settings{
		Established:      timeout("conntrack-tcp-timeout-established", c.TCPEstablishedTimeout.Duration),
		CloseWait:        timeout("conntrack-tcp-timeout-close-wait", c.TCPCloseWaitTimeout.Duration),
		UDPTimeout:       timeout("conntrack-udp-timeout", c.UDPTimeout.Duration),
		UDPStreamTimeout: timeout("conntrack-udp-timeout-stream", c.UDPStreamTimeout.Duration),
		BeLiberal:        c.TCPBeLiberal,
	}
	if *c.MaxPerCore > 0 {
		scaled := min(int(*c.MaxPerCore)*host.CPUs(), maxScaledConntrack)
		r.Conntrack.Max = max(scaled, int(*c.Min))
	}
	if r.Settings.SharesNode() {
		r.Conntrack = conntrack.Settings{}
	}
}

func (r *resolver) resolveHold() {
	s := &r.Settings
	s.Unidle = plan.UnidleMode(r.unidle)
	r.check(slices.Contains([]plan.UnidleMode{plan.UnidleAnnotated, plan.UnidleAll, plan.UnidleOff}, s.Unidle), "unidle", r.unidle, "annotated, all or off")
	r.check(s.UnidlerPort != 0, "unidler-port", s.UnidlerPort, "1 to 65535")
	r.check(r.Hold.PerService > 0, "max-held-per-service", r.Hold.PerService, "1 or more")
	r.check(r.Hold.PerNode >= 0, "max-held", r.Hold.PerNode, "0 or more")
	const leastBytes = 1 << 20 // a few of the largest packets
	r.check(r.Hold.BytesPerService.Value() >= leastBytes, "max-held-bytes-per-service", r.Hold.BytesPerService.String(), "1Mi or more")
	r.check(r.Hold.BytesPerNode.Value() >= leastBytes, "max-held-bytes", r.Hold.BytesPerNode.String(), "1Mi or more")
	r.check(r.Hold.Drain >= 0, "drain-timeout", r.Hold.Drain, "0 or more")
	r.check(time.Second <= r.Hold.ReportInterval && r.Hold.ReportInterval <= time.Hour, "report-interval", r.Hold.ReportInterval, "1s to 1h")
}
