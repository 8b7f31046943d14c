package client

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/sleep/check"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/election"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
)

var (
	daemonSets          = appsv1.SchemeGroupVersion.WithResource("daemonsets")
	definitions         = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
	felixConfigurations = schema.GroupVersionResource{Group: "crd.projectcalico.org", Version: "v1", Resource: "felixconfigurations"}
)

// read takes an object that does not exist for a zero one.
func read[T any](value T, err error) (r check.Read[T]) {
	if err == nil {
		r.Value = value
	} else if !apierrors.IsNotFound(err) {
		r.Err = err
	}
	return r
}

func readAll[T metav1.Object](ctx context.Context, api *cluster.API, source cluster.Source, namespace string) check.Read[[]T] {
	var all []T
	_, err := api.List(ctx, source, namespace, func(o metav1.Object) { all = append(all, o.(T)) })
	return read(all, err)
}

// CheckCluster reads what its user may, and changes nothing.
func (c *Client) CheckCluster(ctx context.Context) (*check.Report, error) {
	if err := c.loadConfig(ctx); err != nil {
		return nil, err
	}
	version, err := c.api.Discovery().ServerVersion()
	if err != nil {
		return nil, err
	}
	f := &check.ClusterFacts{ServerVersion: version.GitVersion, Installation: check.Installation{Release: process.ThisBuild().Version, Config: c.config}}
	var reads sync.WaitGroup
	for _, part := range []func(context.Context, *check.ClusterFacts){c.readNodes, c.readNetwork, c.readKubeProxy, c.readAddresses, c.readInstallation} {
		reads.Go(func() { part(ctx, f) })
	}
	reads.Wait()
	return check.Cluster(f), ctx.Err()
}

func (c *Client) readNodes(ctx context.Context, f *check.ClusterFacts) {
	nodes := cluster.Whole[corev1.Node](cluster.Nodes(nil).Resource)
	var all []*corev1.Node
	_, err := c.api.List(ctx, nodes, metav1.NamespaceAll, func(o metav1.Object) {
		node := o.(*corev1.Node)
		node.Status.Images = nil // they are most of its size
		all = append(all, node)
	})
	f.Nodes = read(all, err)
	f.Now, f.Reports = time.Now(), readAll[*reports.Lease](ctx, c.api, cluster.Leases, report.Namespace)
}

func (c *Client) readNetwork(ctx context.Context, f *check.ClusterFacts) {
	if f.DaemonSets = readAll[*appsv1.DaemonSet](ctx, c.api, cluster.Whole[appsv1.DaemonSet](daemonSets), metav1.NamespaceAll); f.DaemonSets.Err != nil {
		// Most network plugins are there.
		f.DaemonSets.Value = readAll[*appsv1.DaemonSet](ctx, c.api, cluster.Whole[appsv1.DaemonSet](daemonSets), metav1.NamespaceSystem).Value
	}
	felix := read(c.api.Get(ctx, felixConfigurations, "default"))
	if f.CalicoUsesBPF.Err = felix.Err; felix.Value != nil {
		f.CalicoUsesBPF.Value, _, _ = unstructured.NestedBool(felix.Value.Object, "spec", "bpfEnabled") // its schema has checked the type
	}
	groups := read(c.api.Discovery().ServerGroups())
	if f.APIGroups.Err = groups.Err; groups.Value != nil {
		for _, g := range groups.Value.Groups {
			f.APIGroups.Value = append(f.APIGroups.Value, g.Name)
		}
	}
}

// readKubeProxy finds the pods of a DaemonSet, and static pods too.
func (c *Client) readKubeProxy(ctx context.Context, f *check.ClusterFacts) {
	for _, selector := range []string{"k8s-app=kube-proxy", "component=kube-proxy"} {
		pods, err := c.api.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: selector, Limit: 10})
		if err != nil {
			f.KubeProxyPods.Err = err
			return
		}
		f.KubeProxyPods.Value = append(f.KubeProxyPods.Value, pods.Items...)
	}
	mounted := map[string]bool{}
	for _, pod := range f.KubeProxyPods.Value {
		for _, volume := range pod.Spec.Volumes {
			if volume.ConfigMap != nil {
				mounted[volume.ConfigMap.Name] = true
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(mounted)) {
		if files := read(c.api.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, name, metav1.GetOptions{})); files.Value != nil {
			f.KubeProxyFiles.Value = slices.AppendSeq(f.KubeProxyFiles.Value, maps.Values(files.Value.Data))
		} else if files.Err != nil {
			f.KubeProxyFiles.Err = files.Err
		}
	}
}

// readAddresses leaves out what it cannot read. The user's own address of the API server may be a tunnel's.
func (c *Client) readAddresses(ctx context.Context, f *check.ClusterFacts) {
	var kubeadm struct {
		ControlPlaneEndpoint string
		Networking           struct{ PodSubnet string }
	}
	if config, err := c.api.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, "kubeadm-config", metav1.GetOptions{}); err == nil {
		_ = yaml.Unmarshal([]byte(config.Data["ClusterConfiguration"]), &kubeadm) // the check says what is missing
	}
	if f.PodRange = kubeadm.Networking.PodSubnet; strings.Contains(kubeadm.ControlPlaneEndpoint, ":") {
		f.APIServer = "https://" + record.Line(kubeadm.ControlPlaneEndpoint)
		return
	}
	// Of several API servers, one alone would not do.
	slice, err := c.api.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	if err == nil && len(slice.Endpoints) == 1 && len(slice.Ports) == 1 && slice.Ports[0].Port != nil {
		f.APIServer = "https://" + net.JoinHostPort(slice.Endpoints[0].Addresses[0], fmt.Sprint(*slice.Ports[0].Port))
	}
}

func (c *Client) readInstallation(ctx context.Context, f *check.ClusterFacts) {
	get := metav1.GetOptions{}
	f.Leader = read(election.FindLeader(ctx, c.api.CoordinationV1()))
	f.Controller = read(c.api.AppsV1().Deployments(metav1.NamespaceSystem).Get(ctx, check.ControllerName, get))
	f.Role = read(c.api.RbacV1().ClusterRoles().Get(ctx, check.ControllerName, get))
	f.Definition = read(c.api.Get(ctx, definitions, record.Resource.GroupResource().String()))
	_, err := c.api.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Get(ctx, check.ControllerName, get)
	f.HasAdmissionPolicy = read(true, err)
	f.Namespaces = readAll[*corev1.Namespace](ctx, c.api, cluster.Whole[corev1.Namespace](namespaceMetadata.Resource), metav1.NamespaceAll)
	f.Records = read(c.api.ListRecords(ctx, metav1.NamespaceAll))
}
