package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestBesideKubeProxyNothingOfItsIsTaken(t *testing.T) {
	c, err := resolve(t, "--beside-kube-proxy --metrics-bind-address=0.0.0.0", "")
	if got := fmt.Sprint(c.Healthz, c.Metrics, c.Conntrack); err != nil || got != "0.0.0.0:10278 0.0.0.0:10279 {0 0s 0s 0s 0s false}" {
		t.Errorf("got %s, %v", got, err)
	}
	for _, flag := range []string{"--service-proxy-name=x", "--manifests=x", "--unidle=off"} {
		name, _, _ := strings.Cut(flag, "=")
		if _, err := resolve(t, "--beside-kube-proxy "+flag, ""); err == nil || !strings.HasPrefix(err.Error(), name) {
			t.Errorf("with %s: %v", flag, err)
		}
	}
}

func TestSettingsLikeKubeProxys(t *testing.T) {
	c, err := resolve(t, "--beside-kube-proxy --hostname-override=node1 --cluster-cidr=10.1.0.0/16 --nodeport-addresses=10.2.0.0/16", "")
	if err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct{ page, want string }{
		{`{}`, "ClusterCIDR [] all=false bit=14 nodePorts=[] false noExternalIPs=false"},
		{`{"Mode":"nftables","Linux":{"MasqueradeAll":true},"NFTables":{"MasqueradeBit":3},"IPTables":{"MasqueradeBit":4},"NodePortAddresses":["primary"],
			"DetectLocalMode":"ClusterCIDR","DetectLocal":{"ClusterCIDRs":["10.244.0.0/16","fd00::/64"]}}`,
			"ClusterCIDR [10.244.0.0/16 fd00::/64] all=true bit=3 nodePorts=[] true noExternalIPs=false"},
		{`{"Mode":"","ClusterCIDR":"10.244.0.0/16","IPTables":{"MasqueradeAll":true,"MasqueradeBit":4,"SyncPeriod":"30s"}}`,
			"ClusterCIDR [10.244.0.0/16] all=true bit=4 nodePorts=[] false noExternalIPs=false"},
		{`{"mode":"iptables","detectLocalMode":"NodeCIDR","nodePortAddresses":["10.0.0.0/8"],"featureGates":{"AllowServiceExternalIPs":false}}`,
			"NodeCIDR [] all=false bit=14 nodePorts=[10.0.0.0/8] false noExternalIPs=true"},
		{`{"DetectLocalMode":"BridgeInterface","DetectLocal":{"BridgeInterface":"a\" drop"}}`, "--pod-bridge-interface is"},
		{`{"IPTables":{"MasqueradeBit":32}}`, "--iptables-masquerade-bit is"},
		{`[]`, "json: cannot unmarshal"},
	} {
		s, err := c.SettingsLike([]byte(`{"kubeproxy.config.k8s.io":` + test.page + `}`))
		got := fmt.Sprintf("%s %v all=%v bit=%d nodePorts=%v %v noExternalIPs=%v",
			s.Detect, s.ClusterCIDRs, s.MasqueradeAll, s.MasqueradeBit, s.NodePortCIDRs, s.PrimaryNodePorts, s.NoExternalIPs)
		if err != nil {
			got = err.Error()
		} else if !s.BesideKubeProxy || s.NodeName != "node1" || s.UnidlerPort != 10276 {
			t.Errorf("the agent's own settings are lost: %+v", s)
		}
		if !strings.HasPrefix(got, test.want) {
			t.Errorf("%s:\ngot  %s\nwant %s", test.page, got, test.want)
		}
	}
	if _, err := c.SettingsLike([]byte(`{"kubeletconfig":{}}`)); err == nil {
		t.Error("another program's page was taken for kube-proxy's")
	}
}
