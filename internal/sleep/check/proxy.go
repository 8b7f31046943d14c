package check

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
)

// The names of proxies, and the modes of kube-proxy.
const (
	kubeProxy, wakeproxy, noProxy = "kube-proxy", "wakeproxy", "none"
	iptables, nftables, ipvs      = "iptables", "nftables", "ipvs"
)

// A Proxy is what serves the cluster's Services. It is zero if that is not known.
type Proxy struct {
	// Name is kube-proxy, wakeproxy, kube-router or none.
	Name string `json:"name,omitempty"`
	// Version and Mode are "" if they are not known.
	Version string `json:"version,omitempty"`
	Mode    string `json:"mode,omitempty"`

	apiServer, clusterCIDR string
}

func (p Proxy) String() string {
	text := strings.TrimSpace(p.Name + " " + p.Version)
	if p.Mode != "" {
		text += ", in " + p.Mode + " mode"
	}
	return text
}

// flagIn finds a flag's value in a command line, which may be a script or a list in JSON.
func flagIn(line, name string) string {
	if found := regexp.MustCompile(name + `[= ]['"]?([^\s'"]+)`).FindStringSubmatch(line); found != nil {
		return record.Line(strings.TrimSuffix(found[1], ","))
	}
	return ""
}

func commandOf(pod *corev1.PodSpec) string {
	var words []string
	for _, c := range pod.Containers {
		words = slices.Concat(words, c.Command, c.Args)
	}
	return strings.Join(words, " ")
}

var tagVersion = regexp.MustCompile(`:(v\d+\.\d+\.\d+)[^/]*$`)

// findProxy goes by kube-proxy's pods, and else by the distributions that have it built in.
func (f *ClusterFacts) findProxy() Proxy {
	for _, pod := range f.KubeProxyPods.Value {
		if len(pod.Spec.Containers) > 0 && pod.Spec.NodeSelector[corev1.LabelOSStable] != "windows" {
			return f.proxyIn(&pod.Spec)
		}
	}
	if agent := f.daemonSet(wakeproxy); agent != nil && !strings.Contains(commandOf(&agent.Spec.Template.Spec), "--beside-kube-proxy") {
		return Proxy{Name: wakeproxy}
	}
	if router := f.daemonSet("kube-router"); router != nil && flagIn(commandOf(&router.Spec.Template.Spec), "--run-service-proxy") != "false" {
		return Proxy{Name: "kube-router"}
	}
	if p, found := f.builtInProxy(); found || f.KubeProxyPods.Err != nil || f.Nodes.Err != nil {
		return p
	}
	return Proxy{Name: noProxy}
}

func (f *ClusterFacts) builtInProxy() (p Proxy, found bool) {
	for _, n := range f.Nodes.Value {
		k3sFlags, isK3s := n.Annotations["k3s.io/node-args"]
		if strings.Contains(k3sFlags, "--disable-kube-proxy") {
			return Proxy{}, false
		}
		if isK3s || n.Labels["microk8s.io/cluster"] != "" || n.Labels["eks.amazonaws.com/compute-type"] == "auto" {
			p = Proxy{Name: kubeProxy, Version: record.Line(n.Status.NodeInfo.KubeletVersion), Mode: cmp.Or(flagIn(k3sFlags, "proxy-mode"), p.Mode)}
		}
	}
	return p, p.Name != ""
}

// proxyIn reads kube-proxy's flags, and over them its configuration file.
func (f *ClusterFacts) proxyIn(pod *corev1.PodSpec) Proxy {
	command, image := commandOf(pod), pod.Containers[0].Image
	if strings.Contains(image, wakeproxy) {
		return Proxy{Name: wakeproxy}
	}
	p := Proxy{Name: kubeProxy, apiServer: flagIn(command, "--master"), clusterCIDR: flagIn(command, "--cluster-cidr")}
	image, _, _ = strings.Cut(image, "@")
	if found := tagVersion.FindStringSubmatch(image); found != nil {
		p.Version = found[1]
	}
	if flagIn(command, "--config") == "" {
		p.Mode = cmp.Or(flagIn(command, "--proxy-mode"), iptables)
	}
	for _, text := range f.KubeProxyFiles.Value {
		var file struct{ Kind, Mode, ClusterCIDR string }
		if yaml.Unmarshal([]byte(text), &file) == nil && file.Kind == "KubeProxyConfiguration" && p.Mode == "" {
			p.Mode, p.clusterCIDR = record.Line(cmp.Or(file.Mode, iptables)), record.Line(file.ClusterCIDR)
		} else if kubeconfig, err := clientcmd.Load([]byte(text)); err == nil {
			for _, cluster := range kubeconfig.Clusters {
				p.apiServer = cmp.Or(p.apiServer, record.Line(cluster.Server))
			}
		}
	}
	return p
}

// daemonSet returns one that has pods, or nil.
func (f *ClusterFacts) daemonSet(name string) *appsv1.DaemonSet {
	for _, d := range f.DaemonSets.Value {
		if d.Name == name && d.Status.DesiredNumberScheduled > 0 {
			return d
		}
	}
	return nil
}

// plugins has the names of each one's DaemonSet. One that bypasses translates connections to Services before netfilter sees them.
var plugins = []struct {
	name       string
	daemonSets []string
	bypasses   bool
}{
	{"Cilium", []string{"cilium", "cilium-agent", "anetd"}, true},
	{"Antrea", []string{"antrea-agent"}, true},
	{"Kube-OVN", []string{"kube-ovn-cni"}, true},
	{"OVN-Kubernetes", []string{"ovnkube-node"}, true},
	{"Calico", []string{"calico-node"}, false},
	{"Canal", []string{"canal", "rke2-canal"}, false},
	{"Flannel", []string{"kube-flannel-ds", "kube-flannel"}, false},
	{"kindnet", []string{"kindnet"}, false},
	{"kube-router", []string{"kube-router"}, false},
	{"Weave Net", []string{"weave-net"}, false},
	{"Amazon's VPC CNI", []string{"aws-node"}, false},
	{"Azure CNI", []string{"azure-cns", "azure-cni-networkmonitor"}, false},
	{"GKE's netd", []string{"netd"}, false},
}

// findPlugins returns all that it finds, and again those that bypass netfilter.
func (f *ClusterFacts) findPlugins() (all, bypassing []string) {
	all = []string{}
	for _, plugin := range plugins {
		at := slices.IndexFunc(plugin.daemonSets, func(name string) bool { return f.daemonSet(name) != nil })
		if at < 0 {
			continue
		}
		name, bypasses := plugin.name, plugin.bypasses
		if name == "Calico" && (f.CalicoUsesBPF.Value || hasVariable(f.daemonSet(plugin.daemonSets[at]), "FELIX_BPFENABLED")) {
			name, bypasses = "Calico's eBPF data plane", true
		}
		if all = append(all, name); bypasses {
			bypassing = append(bypassing, name)
		}
	}
	return all, bypassing
}

// hasVariable reports whether a container has a variable that is true.
func hasVariable(d *appsv1.DaemonSet, name string) bool {
	return slices.ContainsFunc(d.Spec.Template.Spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == name && strings.EqualFold(v.Value, "true") })
	})
}
