package nodes

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A Node runs kubelet, containerd and runc, in namespaces and cgroups of its own.
type Node struct {
	*lab.Host
	Cgroups CgroupVersion
	number  int
	init    *lab.Process
}

func (n *Node) podCIDRs() []string { return lab.Both(fmt.Sprintf("10.244.%d.0/24", n.number)) }

// connect joins the node to the LAN, with a route to each other node's pods.
func (c *Cluster) connect(t lab.T, n *Node) {
	c.Outside.Plug(t, n.Host, lan)
	for setting, value := range map[string]string{
		"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1", "bridge/bridge-nf-call-iptables": "1", "bridge/bridge-nf-call-ip6tables": "1",
	} {
		n.Sysctl(t, setting, value)
	}
	for family, gateway := range lab.Both(c.Outside.IP.String()) {
		ip := lab.Both(n.IP.String())[family]
		n.Run(t, "ip", "address", "add", lab.Both(n.IP.String() + "/24")[family], "dev", "eth0")
		n.Run(t, "ip", "route", "add", "default", "via", gateway)
		c.Outside.Run(t, "ip", "route", "add", n.podCIDRs()[family], "via", ip)
		for _, other := range c.Nodes {
			if other != n {
				n.Run(t, "ip", "route", "add", other.podCIDRs()[family], "via", lab.Both(other.IP.String())[family])
			}
		}
	}
}

// boot starts the node, and does not wait for it.
func (c *Cluster) boot(t lab.T, n *Node, wanted CgroupVersion) {
	kubelet, err := exec.LookPath("kubelet")
	lab.Must(t, err)
	m := machine{Name: n.Name, Dir: t.TempDir(), Kubelet: kubelet, Cgroups: newCgroups(t, wanted)}
	n.Cgroups = m.Cgroups[0].version()
	files := t.TempDir()
	for path, text := range c.filesOf(t, n) {
		lab.Must(t, os.MkdirAll(filepath.Join(files, filepath.Dir(path)), 0o755))
		lab.Must(t, os.WriteFile(filepath.Join(files, path), []byte(text), 0o755))
	}
	m.Layers = []string{files, lab.Scratch(nodeRoot)}
	n.init = n.Start(t, lab.Command{
		Args:       []string{"/proc/self/exe"},
		Env:        []string{machineVariable + "=" + lab.JSON(m)},
		Namespaces: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC,
	})
}

func (c *Cluster) filesOf(t lab.T, n *Node) map[string]string {
	pods := n.podCIDRs()
	return map[string]string{
		"etc/hosts":       "127.0.0.1 localhost " + n.Name + "\n",
		"etc/resolv.conf": "",
		"etc/machine-id":  strings.ReplaceAll(string(uuid.NewUUID()), "-", ""),

		// Tests take a pod's two addresses for twins. Two pods that start at once could get each other's second address.
		"usr/lib/cni/host-local-in-turn":   "#!/bin/sh\nexec flock /run/host-local.lock /usr/lib/cni/host-local\n",
		"etc/cni/net.d/10-bridge.conflist": fmt.Sprintf(networkPlugins, pods[0], pods[1]),
		// A node can have no controller of cgroup v2: its parent has processes, and so cannot pass any on.
		"etc/containerd/config.toml": fmt.Sprintf(containerdConfig, n.Cgroups == CgroupV2, Registry),

		"etc/kubernetes/ca.crt":       lab.Self().Read(t, c.pki("ca.crt")),
		"etc/kubernetes/kubelet.conf": c.kubeadm(t, "kubeconfig", "user", "--org=system:nodes", "--client-name=system:node:"+n.Name),
		"etc/kubernetes/kubelet.yaml": fmt.Sprintf(kubeletConfig, strings.TrimSpace(lab.Self().Read(t, "/proc/self/oom_score_adj"))),
		"etc/kubernetes/kubelet.flags": "--config=/etc/kubernetes/kubelet.yaml --kubeconfig=/etc/kubernetes/kubelet.conf " +
			"--housekeeping-interval=10m --node-ip=" + strings.Join(lab.Both(n.IP.String()), ","),
	}
}

const networkPlugins = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
	{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
	 "ipam": {"type": "host-local-in-turn", "ranges": [[{"subnet": %q}], [{"subnet": %q}]]}},
	{"type": "portmap", "capabilities": {"portMappings": true}}]}`

// Without CAP_SYS_RESOURCE, no process may lower its OOM score: hence restrict_oom_score_adj here,
// and oomScoreAdj for kubelet. No test reads the containers' statistics, so both programs collect them seldom.
const containerdConfig = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:lab"
restrict_oom_score_adj = true
disable_apparmor = true
stats_collect_period = 600
disable_cgroup = %t
cni.bin_dir = "/usr/lib/cni"
registry.mirrors."*".endpoint = ["http://%s"]
`

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: /etc/kubernetes/ca.crt}}
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: %s
evictionHard: {memory.available: "0%%", nodefs.available: "0%%", nodefs.inodesFree: "0%%", imagefs.available: "0%%"}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
registryPullQPS: 0
`

func (c *Cluster) awaitReady(t lab.T, n *Node) {
	lab.Within(t, Patience, func() error {
		if !n.init.Running() {
			t.Fatalf("%s ended", n.Name)
		}
		object, err := c.CoreV1().Nodes().Get(context.Background(), n.Name, lab.Get)
		if err != nil {
			return err
		}
		if object.Spec.PodCIDR == "" {
			object.Spec.PodCIDRs = n.podCIDRs()
			object.Spec.PodCIDR = object.Spec.PodCIDRs[0]
			if _, err := c.CoreV1().Nodes().Update(context.Background(), object, lab.Update); err != nil {
				return err
			}
		}
		ready := slices.ContainsFunc(object.Status.Conditions, func(condition corev1.NodeCondition) bool {
			return condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue
		})
		return lab.Equal("whether "+n.Name+" takes pods", ready && len(object.Spec.Taints) == 0, true)
	})
}

// Shell returns the arguments that run a command inside the node, with the node's own programs.
func (n *Node) Shell(command string) []string {
	return []string{"nsenter", fmt.Sprint("--target=", n.init.PID()), "--mount", "--pid", "--cgroup", "/bin/sh", "-c", command}
}

// Inside returns a client in the network namespace of a pod that runs.
func (c *Cluster) Inside(t lab.T, pod corev1.Pod) lab.Client {
	t.Helper()
	node := c.Nodes[slices.IndexFunc(c.Nodes, func(n *Node) bool { return n.Name == pod.Spec.NodeName })]
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/root/run/netns/*", node.init.PID()))
	lab.Must(t, err)
	for _, path := range paths {
		host, err := lab.OpenHost(t, pod.Name, path)
		if err != nil {
			continue // another pod's, which has just ended or is being made
		}
		var addresses []net.Addr
		host.Do(func() { addresses, _ = net.InterfaceAddrs() })
		if slices.ContainsFunc(addresses, func(a net.Addr) bool { return strings.HasPrefix(a.String(), pod.Status.PodIP+"/") }) {
			host.IP = netip.MustParseAddr(pod.Status.PodIP)
			return lab.Client{Host: host}
		}
	}
	t.Fatalf("no namespace on %s has the address of pod %s", node.Name, pod.Name)
	return lab.Client{}
}
