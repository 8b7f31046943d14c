package client

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
)

// maxPodSearches bounds those of one status, and searchesAtOnce those at a time. The API server goes through every pod for each.
const maxPodSearches, searchesAtOnce = 50, 8

// A User is the client that last used or woke a Service.
type User struct {
	Address netip.Addr `json:"address"`
	// Pod, as namespace/name, or Node is what had that address, if that was found.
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
	// nodes is nil until they have been listed. pods has "" for an address that was not found.
	nodes, pods map[netip.Addr]string
}

// listNodes makes known their addresses, once. One who may not list them is told less.
func (d *directory) listNodes(ctx context.Context) {
	if d.nodes != nil {
		return
	}
	d.nodes = map[netip.Addr]string{}
	_, _ = d.api.List(ctx, cluster.Whole[corev1.Node](cluster.Nodes(nil).Resource), metav1.NamespaceAll, func(o metav1.Object) {
		for _, a := range o.(*corev1.Node).Status.Addresses {
			if ip, ok := apiaddr.ParseIP(a.Address); ok {
				d.nodes[ip] = o.GetName()
			}
		}
	})
}

// nameClients gives each group's last client its pod or its node. Listing the nodes of a large cluster takes as long as
// many searches for a pod. So it comes first only if there are many clients, and otherwise only if one is no pod.
func (d *directory) nameClients(ctx context.Context, groups []*Group) {
	groups = slices.DeleteFunc(slices.Clone(groups), func(g *Group) bool { return g.LastClient == nil || g.LastClient.Pod != "" })
	if len(groups) > searchesAtOnce {
		d.listNodes(ctx)
	}
	d.findPods(ctx, groups)
	for _, g := range groups {
		user := g.LastClient
		if user.Pod = d.pods[user.Address]; user.Pod == "" {
			d.listNodes(ctx)
			user.Node = d.nodes[user.Address]
		}
	}
}

// findPods looks in every namespace or, for one who may not, in the group's.
func (d *directory) findPods(ctx context.Context, groups []*Group) {
	if d.pods == nil {
		d.pods = map[netip.Addr]string{}
	}
	var searches errgroup.Group
	var mu sync.Mutex
	searches.SetLimit(searchesAtOnce)
	for _, g := range groups {
		address := g.LastClient.Address
		mu.Lock()
		_, searched := d.pods[address]
		search := !searched && d.nodes[address] == "" && len(d.pods) < maxPodSearches
		if search {
			d.pods[address] = ""
		}
		mu.Unlock()
		if search {
			searches.Go(func() error {
				pod, err := d.api.FindPod(ctx, metav1.NamespaceAll, address, g.LastUse)
				if apierrors.IsForbidden(err) {
					pod, _ = d.api.FindPod(ctx, g.Namespace, address, g.LastUse)
				}
				mu.Lock()
				defer mu.Unlock()
				d.pods[address] = pod
				return nil
			})
		}
	}
	_ = searches.Wait() // none fails
}
