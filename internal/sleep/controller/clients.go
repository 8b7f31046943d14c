package controller

import (
	"context"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/rules"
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

// lastCalls returns the latest call for each Service's pods. One who may not list Events is told less.
func (c *Client) lastCalls(ctx context.Context, namespace string) map[rules.Name]reports.Use {
	list, err := c.api.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: callSelector.String()})
	if err != nil {
		return nil
	}
	calls := map[rules.Name]reports.Use{}
	for _, e := range list.Items {
		name := rules.Name{Namespace: e.Namespace, Name: e.InvolvedObject.Name}
		client, named := apiaddr.ParseIP(e.Annotations[report.ClientAnnotation])
		if at := e.LastTimestamp.Time; named && at.After(calls[name].At) && time.Until(at) < time.Minute {
			calls[name] = reports.Use{At: at, Client: client}
		}
	}
	return calls
}

// A directory finds whose an address is.
type directory struct {
	*Client
	known    map[netip.Addr]User
	searches int
}

func (c *Client) newDirectory(nodes []corev1.Node) *directory {
	d := &directory{Client: c, known: map[netip.Addr]User{}}
	for _, n := range nodes {
		for _, a := range n.Status.Addresses {
			if ip, ok := apiaddr.ParseIP(a.Address); ok {
				d.known[ip] = User{Address: ip, Node: n.Name}
			}
		}
	}
	return d
}

// find looks for a pod in every namespace or, for one who may not, in the given one. The API server
// knows a pod only by its first address.
func (d *directory) find(ctx context.Context, ip netip.Addr, namespace string) User {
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
