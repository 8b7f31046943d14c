package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
)

const header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"

func resolve(t *testing.T, line, file string) (*Config, error) {
	t.Helper()
	args := strings.Fields(line)
	if file != "" {
		path := filepath.Join(t.TempDir(), "config.conf")
		if err := os.WriteFile(path, []byte(file), 0o644); err != nil {
			t.Fatal(err)
		}
		args = append(args, "--config", path)
	}
	f, fs := NewFlags(), pflag.NewFlagSet("", pflag.ContinueOnError)
	f.AddRuleFlags(fs)
	f.AddAgentFlags(fs)
	if err := fs.Parse(args); err != nil {
		t.Fatal(err)
	}
	return f.Resolve(fs)
}

func TestValues(t *testing.T) {
	rules := func(c *Config) string {
		return fmt.Sprintf("%s %v %d %v %v", c.Mode, c.Settings.MasqueradeAll, c.Settings.MasqueradeBit, c.SyncPeriod, c.MinSyncPeriod)
	}
	servers := func(c *Config) string { return fmt.Sprint(c.Healthz, c.Metrics) }
	conntrack := func(c *Config) string {
		return fmt.Sprint(c.Conntrack.Max, c.Conntrack.Established, c.Conntrack.CloseWait, c.QPS)
	}
	nodePorts := func(c *Config) string { return fmt.Sprint(c.Settings.PrimaryNodePorts, c.Settings.NodePortCIDRs) }
	gates := func(c *Config) string {
		s := c.Settings
		return fmt.Sprint(s.NoExternalIPs, s.NoLoopbackRelay, s.NoServiceCIDRs, s.NoNodeHints, len(c.Warnings))
	}
	balance := func(c *Config) string { return fmt.Sprint(c.Settings.Balance, c.Warnings) }
	liberal := func(c *Config) string { return fmt.Sprint(c.Conntrack.BeLiberal, c.Warnings) }
	const sections = "iptables: {masqueradeBit: 3, syncPeriod: 3s}\nnftables: {masqueradeAll: true, masqueradeBit: 0, minSyncPeriod: 2s}\n"
	for _, c := range []struct {
		line, file string
		show       func(*Config) string
		want       string
	}{
		{"", "", rules, " false 14 30s 0s"},
		{"--proxy-mode=nftables --masquerade-all --iptables-masquerade-bit=2 --iptables-sync-period=9s", "", rules, "nftables true 2 9s 0s"},
		{"--proxy-mode=nftables --masquerade-all", header + sections, rules, "iptables false 3 3s 0s"},
		{"", header + sections + "mode: nftables", rules, "nftables true 0 30s 2s"},
		{"", header + "mode: ipvs\nmode: nftables\n---\nkind: Other", rules, "nftables false 14 30s 0s"},
		{"", header + sections + "mode: ipvs\nipvs: {syncPeriod: 7s, minSyncPeriod: 1s}", rules, " false 3 7s 1s"},
		{"--proxy-mode=ipvs --masquerade-all --ipvs-sync-period=8s --iptables-sync-period=9s", "", rules, " true 14 8s 0s"},
		{"--proxy-mode=ipvs", "", nodePorts, "false [0.0.0.0/0 ::/0]"},
		{"--proxy-mode=ipvs --nodeport-addresses=primary", "", nodePorts, "true []"},
		{"", header + "mode: ipvs\nipvs: {excludeCIDRs: [10.1.0.0/16]}", func(c *Config) string {
			return fmt.Sprint(c.IPVS.Others, " ", c.PreferredMode(), " ", c.EffectiveWith(NFTables).Mode)
		}, "[10.1.0.0/16] nftables ipvs"},
		{"--ipvs-scheduler=sh", "", balance, "random []"},
		{"--balance=flow-hash", header + "mode: nftables", balance, "flow-hash []"},
		{"", header + "mode: ipvs", balance, "round-robin []"},
		{"", header + "mode: ipvs\nipvs: {scheduler: wrr, strictARP: true}", balance, "round-robin []"},
		{"--proxy-mode=ipvs --ipvs-scheduler=sh", "", balance, "source-hash []"},
		{"--proxy-mode=ipvs --ipvs-scheduler=mh", "", balance, "flow-hash []"},
		{"--proxy-mode=ipvs --ipvs-scheduler=lc --balance=random", "", balance, "random []"},
		{"--proxy-mode=ipvs --ipvs-scheduler=lc", "", balance,
			`round-robin [wakeproxy has nothing like the IPVS scheduler "lc", and balances by round-robin; --balance chooses another way]`},
		{"--bind-address= --cluster-cidr=0.0.0.0/0", "", func(c *Config) string { return fmt.Sprint(c.Settings.NodeIP, c.Settings.ClusterCIDRs) }, "invalid IP [0.0.0.0/0]"},
		{"--healthz-bind-address=127.0.0.1 --metrics-bind-address=[::]:9", "", servers, "127.0.0.1:10256 [::]:9"},
		{"--healthz-bind-address=127.0.0.1 --healthz-port=7 --metrics-port=8", "", servers, "127.0.0.1:7 127.0.0.1:8"},
		{"--healthz-port=0 --metrics-bind-address=", "", servers, "invalid AddrPort invalid AddrPort"},
		{"--service-proxy-name=x --metrics-bind-address=127.0.0.1:9", "", servers, "invalid AddrPort 127.0.0.1:9"},
		{"--service-proxy-name=x", "", conntrack, "0 0s 0s 5"},
		{"", "", liberal, "true []"},
		{"", header + "mode: nftables\nconntrack: {tcpBeLiberal: false}", liberal, "true []"},
		{"--conntrack-tcp-be-liberal=false", "", liberal, "false []"},
		{"--conntrack-tcp-be-liberal=false", header + "mode: nftables", liberal, "false []"},
		{"--conntrack-tcp-be-liberal=false", header + "mode: nftables\nconntrack: {tcpBeLiberal: true}", liberal, "true []"},
		{"--beside-kube-proxy", "", liberal, "false []"},
		{"--service-proxy-name=x", "", liberal, "false []"},
		{"--conntrack-max-per-core=2000000", "", conntrack, "1048576 24h0m0s 1h0m0s 5"},
		{"--conntrack-max-per-core=2000000 --conntrack-min=3000000", "", conntrack, "3000000 24h0m0s 1h0m0s 5"},
		{"--nodeport-addresses=primary,localhost,10.0.0.0/8", "", nodePorts, "true [127.0.0.0/8 ::1/128 10.0.0.0/8]"},
		{"", header + "nodePortAddresses: [all]", nodePorts, "false [0.0.0.0/0 ::/0]"},
		{"--feature-gates=AllowServiceExternalIPs=true,Unheard=false", "", gates, "false false false false 1"},
		{"--feature-gates=AllowServiceExternalIPs=false --feature-gates=MultiCIDRServiceAllocator=false", "", gates, "true false true false 0"},
		{"--feature-gates=AllowServiceExternalIPs=false", header + "mode: nftables\nfeatureGates: {PreferSameTrafficDistribution: false}", gates, "true false false true 0"},
		{"", header + "mode: nftables\nfeatureGates: {AllowServiceExternalIPs: false, KubeProxyNFTablesLocalhostNodePorts: false}", gates, "true true false false 0"},
		{"--healthz-port=7", header + "bindAddress: '::'\nmetricsBindAddress: ''", servers, "[::]:10256 [::1]:10249"},
		{"", header + "clientConnection: {qps: 0}\nconntrack: {maxPerCore: null, min: null, tcpEstablishedTimeout: null}", conntrack, fmt.Sprint(max(131072, min(32768*host.CPUs(), 1<<20)), " 24h0m0s 1h0m0s 5")},
		{"", header + "conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}", conntrack, "0 0s 0s 5"},
		{"--hostname-override=Flag --master=https://m -v=4 --unidle=all", header + "hostnameOverride: file", func(c *Config) string {
			return fmt.Sprint(c.Settings.NodeName, " ", c.Master, " ", c.Logging.Verbosity, " ", c.Settings.Unidle)
		}, "flag https://m 4 all"},
	} {
		if got, err := resolve(t, c.line, c.file); err != nil {
			t.Errorf("%s %q: %v", c.line, c.file, err)
		} else if c.show(got) != c.want {
			t.Errorf("%s %q: got %s, want %s", c.line, c.file, c.show(got), c.want)
		}
	}
}

func TestFaultsNameFieldValueAndWhatIsAllowed(t *testing.T) {
	for input, want := range map[string]string{
		"--proxy-mode=userspace":                                 `--proxy-mode is "userspace"; want nftables, iptables or ipvs`,
		"--balance=rr":                                           `--balance is "rr"; want random, round-robin, source-hash or flow-hash`,
		"--balance=random --beside-kube-proxy":                   `--balance is "random"; want none with --beside-kube-proxy`,
		"--service-metrics --beside-kube-proxy":                  `--service-metrics is "true"; want none with --beside-kube-proxy`,
		"--proxy-mode=ipvs --ipvs-min-sync-period=1h":            `--ipvs-min-sync-period is "1h0m0s"; want from 0`,
		header + "mode: ipvs\nipvs: {excludeCIDRs: [10.0.0.1]}":  `ipvs.excludeCIDRs is "10.0.0.1"; want CIDRs`,
		header + "mode: ipvs\niptables: {masqueradeBit: 40}":     `iptables.masqueradeBit is "40"`,
		header + "mode: ipvs\nipvs: {syncPeriod: -1s}":           `ipvs.syncPeriod is "-1s"`,
		"--cluster-cidr=10.0.0.0/8,11.0.0.0/8":                   `--cluster-cidr is "10.0.0.0/8,11.0.0.0/8"; want`,
		"--nodeport-addresses=primary,local":                     `--nodeport-addresses is "local"; want CIDRs, primary, localhost or all`,
		"--iptables-masquerade-bit=32":                           `is "32"; want 0 to 31`,
		"--detect-local-mode=BridgeInterface":                    `--pod-bridge-interface is ""`,
		"--healthz-bind-address=localhost:1":                     `--healthz-bind-address is "localhost:1"; want an IP address`,
		"--max-held-bytes=64m":                                   `--max-held-bytes is "64m"; want 1Mi or more`,
		"--max-held-bytes-per-service=0":                         `--max-held-bytes-per-service is "0"; want 1Mi or more`,
		"--unidle=some":                                          "want annotated, all or off",
		"--manifests=d --kubeconfig=k":                           "either it or a cluster",
		"--config=/nowhere":                                      "/nowhere: no such file",
		header + "mode: nftables\nnftables: {masqueradeBit: -1}": `config.conf: nftables.masqueradeBit is "-1"; want 0 to 31`,
		header + "iptables: {syncPeriod: soon}":                  `config.conf: iptables.syncPeriod is "soon": time: invalid duration`,
		header + "conntrack: {min: many}":                        `conntrack.min is "many": got a string, want int32`,
		header + "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: 'a -j DROP'}": "detectLocal.interfaceNamePrefix",
		"apiVersion: v1\nkind: ConfigMap": `kind "ConfigMap"; want kubeproxy.config.k8s.io/v1alpha1`,
	} {
		line, file := input, ""
		if !strings.HasPrefix(input, "--") {
			line, file = "", input
		}
		if _, err := resolve(t, line, file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
