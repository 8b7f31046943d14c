// Package nodes builds real Kubernetes clusters inside the lab: kubelet, containerd, runc and the CNI
// bridge on each of two nodes, under a whole control plane, with CoreDNS and a registry. It needs
// root, and changes nothing of the machine's own. It must not know how any proxy works.
//
//	outside 192.168.10.1: the control plane, the registry, and whoever operates the cluster
//	   ├ node1 192.168.10.11, with pods in 10.244.1.0/24
//	   └ node2 192.168.10.12, with pods in 10.244.2.0/24
//
// As elsewhere in the lab, every address has a twin in IPv6, and there is no route out.
package nodes

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const (
	outsideIP = "192.168.10.1"
	// APIServer is the address that needs no proxy.
	APIServer = "https://" + outsideIP + ":6443"
	// Patience is how long real pods and nodes may take on a busy machine.
	Patience = 2 * lab.Patience

	lan = "lan"
)

var serial atomic.Int32

// A Cluster starts with no proxy, so its CoreDNS is not ready until one is installed.
type Cluster struct {
	*lab.Cluster
	Outside *lab.Host
	Nodes   []*Node
	dir     string
}

// Need skips a test on a machine that cannot run real nodes, and under CI fails it.
func Need(t lab.T) {
	t.Helper()
	lab.NeedRoot(t, "real nodes")
	lab.Need(t, programs...)
}

// New starts a cluster. On a machine that has both versions of cgroups, the first node has version 1
// and the second has version 2.
func New(t lab.T) *Cluster {
	t.Helper()
	Need(t)
	c := &Cluster{Outside: lab.NewHost(t, "outside"), dir: t.TempDir()}
	c.Outside.IP = netip.MustParseAddr(outsideIP)
	c.Outside.Run(t, "ip", "link", "add", lan, "up", "address", "02:00:00:00:00:01", "type", "bridge")
	for _, address := range lab.Both(outsideIP + "/24") {
		c.Outside.Run(t, "ip", "address", "add", address, "dev", lan)
	}
	c.startControlPlane(t)
	serveRegistry(t, c.Outside)
	for number := 1; number <= 2; number++ {
		n := &Node{Host: lab.NewHost(t, fmt.Sprint("node", number)), number: number}
		n.IP = netip.AddrFrom4([4]byte{192, 168, 10, byte(10 + number)})
		c.Nodes = append(c.Nodes, n)
	}
	for i, n := range c.Nodes {
		c.connect(t, n)
		c.boot(t, n, []CgroupVersion{CgroupV1, CgroupV2}[i])
	}
	for _, n := range c.Nodes {
		c.awaitReady(t, n)
	}
	t.Cleanup(func() { c.describeIfFailed(t) })
	c.enforcePolicies(t)
	c.installCoreDNS(t)
	return c
}

// The size of the conntrack table is the whole machine's, and kube-proxy is privileged: hence maxPerCore.
const kubeadmConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: ` + outsideIP + `}
nodeRegistration: {name: control, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: ` + kubernetesVersion + `
imageRepository: ` + Registry + `
dns: {imageTag: lab}
encryptionAlgorithm: ECDSA-P256
certificatesDir: %q
networking: {podSubnet: %q, serviceSubnet: %q}
controllerManager: {extraArgs: [{name: node-cidr-mask-size-ipv6, value: "120"}]}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
`

// The dual-stack ranges.
var (
	ClusterCIDRs = strings.Join(lab.Both(lab.ClusterCIDR), ",")
	serviceCIDRs = strings.Join(lab.Both(lab.ServiceCIDR), ",")
)

func (c *Cluster) pki(name string) string { return filepath.Join(c.dir, "pki", name) }

func (c *Cluster) kubeadm(t lab.T, args ...string) string {
	t.Helper()
	return c.Outside.Run(t, append([]string{"kubeadm", "--config", filepath.Join(c.dir, "kubeadm.yaml")}, args...)...)
}

func (c *Cluster) startControlPlane(t lab.T) {
	config := fmt.Appendf(nil, kubeadmConfig, c.pki(""), ClusterCIDRs, serviceCIDRs)
	lab.Must(t, os.WriteFile(filepath.Join(c.dir, "kubeadm.yaml"), config, 0o644))
	c.kubeadm(t, "init", "phase", "certs", "all")
	c.kubeadm(t, "init", "phase", "kubeconfig", "all", "--kubeconfig-dir", c.dir)
	start := func(args ...string) { c.Outside.Start(t, lab.Command{Args: args, Dir: c.dir}) }
	start("etcd", "--data-dir=etcd", "--unsafe-no-fsync", "--logger=zap", "--log-level=error")
	start("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--advertise-address="+outsideIP,
		"--service-cluster-ip-range="+serviceCIDRs, "--allow-privileged", "--enable-priority-and-fairness=false",
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction",
		"--client-ca-file=pki/ca.crt", "--tls-cert-file=pki/apiserver.crt", "--tls-private-key-file=pki/apiserver.key",
		"--kubelet-client-certificate=pki/apiserver-kubelet-client.crt", "--kubelet-client-key=pki/apiserver-kubelet-client.key",
		"--kubelet-preferred-address-types=InternalIP", "--service-account-issuer=lab",
		"--service-account-key-file=pki/sa.pub", "--service-account-signing-key-file=pki/sa.key")
	c.Cluster = lab.Attach(t, c.Outside, filepath.Join(c.dir, "super-admin.conf"))
	lab.Within(t, Patience, func() error {
		return c.Discovery().RESTClient().Get().AbsPath("/readyz").Do(context.Background()).Error()
	})
	start("kube-controller-manager", "--kubeconfig=controller-manager.conf", "--leader-elect=false", "--secure-port=0",
		"--use-service-account-credentials", "--root-ca-file=pki/ca.crt", "--service-account-private-key-file=pki/sa.key",
		"--flex-volume-plugin-dir=flexvolume")
	start("kube-scheduler", "--kubeconfig=scheduler.conf", "--leader-elect=false", "--secure-port=0")
	c.kubeadm(t, "init", "phase", "upload-config", "kubeadm", "--kubeconfig", c.Admin)
	c.Kubectl(t, "", "create", "clusterrolebinding", "kubelet-client", "--clusterrole=system:kubelet-api-admin", "--user=kube-apiserver-kubelet-client")
}

func (c *Cluster) addOn(t lab.T, name string) string {
	return c.kubeadm(t, "init", "phase", "addon", name, "--kubeconfig", c.Admin, "--print-manifest")
}

// unusedDNS matches forwarding, as there is nowhere to forward to, and options that this CoreDNS predates.
var unusedDNS = regexp.MustCompile(`(?s)forward \. .*?\}|disable (success|denial) \S+`)

func (c *Cluster) installCoreDNS(t lab.T) {
	c.Kubectl(t, unusedDNS.ReplaceAllString(c.addOn(t, "coredns"), ""), "apply", "-f", "-")
}

// InstallKubeProxy installs kubeadm's, and waits for it. kubeadm's own mode is "", which means iptables.
func (c *Cluster) InstallKubeProxy(t lab.T, mode string) {
	manifest := c.addOn(t, "kube-proxy")
	lab.Must(t, lab.Has(manifest, `mode: ""`))
	c.Kubectl(t, strings.Replace(manifest, `mode: ""`, fmt.Sprintf("mode: %q", mode), 1), "apply", "-f", "-")
	c.AwaitRollout(t, "kube-system", "daemonset/kube-proxy")
}

func (c *Cluster) describeIfFailed(t lab.T) {
	if !t.Failed() {
		return
	}
	for _, command := range []string{
		"get pods -A -o wide",
		"get events -A --field-selector=type=Warning",
		"logs -n kube-system --prefix --tail=40 --all-containers -l k8s-app=kube-proxy",
		"logs -n kube-system --prefix --tail=40 --all-containers -l app.kubernetes.io/name",
	} {
		p := c.Outside.Exec(t, lab.Command{Args: append([]string{"kubectl", "--kubeconfig", c.Admin, "--cache-dir", c.dir}, strings.Fields(command)...)})
		t.Logf("kubectl %s:\n%s%s", command, p.Output(), p.Log())
	}
}
