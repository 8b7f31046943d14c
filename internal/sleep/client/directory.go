package client

import (
	"context"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
)

// maxPodSearches bounds those of one status. The API server goes through every pod for each.
const maxPodSearches = 50

// A User is the client that last used or woke a Service.
type User struct {
	Address netip.Addr `json:"address"`
	// Pod, as namespace/name, or Node is what has that address now, if that was found.
	Pod  string `json:"pod,omitempty"`
	Node string `json:"node,omitempty"`
}

func (u User) String() string {
	switch {
	case u.Pod != "":
		return u.Address.String() + " (" + u.Pod + ")"
	case u.Node != "":
		return u.Address.String() + " (node " + u.Node + ")"
	}
	return u.Address.String()
}

// A directory finds whose an address is.
type directory struct {
	*Client
	known    map[netip.Addr]User
	searches int
}

// listNodes makes known their addresses. One who may not list them is told less.
func (d *directory) listNodes(ctx context.Context) {
	d.known = map[netip.Addr]User{}
	nodes := cluster.Source{Resource: cluster.Nodes(nil).Resource, Example: &corev1.Node{}, Keep: func(o runtime.Object) metav1.Object { return o.(*corev1.Node) }}
	_, _ = d.api.List(ctx, nodes, metav1.NamespaceAll, func(o metav1.Object) {
		for _, a := range o.(*corev1.Node).Status.Addresses {
			if ip, ok := apiaddr.ParseIP(a.Address); ok {
				d.known[ip] = User{Address: ip, Node: o.GetName()}
			}
		}
	})
}

// find looks for a pod in every namespace or, for one who may not, in the given one. The API server
// knows a pod only by its first address.
func (d *directory) find(ctx context.Context, ip netip.Addr, namespace string) User {
	if d.known == nil {
		d.listNodes(ctx)
	}
	ip = ip.WithZone("") // a zone is free text
	user, known := d.known[ip]
	if known {
		return user
	}
	user = User{Address: ip}
	if d.searches == maxPodSearches {
		return user
	}
	d.searches++
	// A pod that has ended keeps its address in its status, and version 0 is served from a cache.
	running := fields.Set{"status.podIP": ip.String(), "status.phase": string(corev1.PodRunning)}
	options := metav1.ListOptions{FieldSelector: running.String(), ResourceVersion: "0"}
	pods, err := d.api.CoreV1().Pods(metav1.NamespaceAll).List(ctx, options)
	if apierrors.IsForbidden(err) {
		pods, err = d.api.CoreV1().Pods(namespace).List(ctx, options)
	}
	if err == nil && len(pods.Items) == 1 {
		user.Pod = pods.Items[0].Namespace + "/" + pods.Items[0].Name
	}
	d.known[ip] = user
	return user
}
