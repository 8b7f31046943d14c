// Package cluster feeds the sync loop from an API server. It converts each object as it arrives and
// keeps none of the API's forms. It must not interpret them.
package cluster

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Source lists and watches what one node needs.
type Source struct {
	pods    *localPods
	refused *prometheus.GaugeVec
	kinds   []interface {
		follow(ctx context.Context, send func(plan.Update), listed func())
		once(ctx context.Context, into plan.Update) error
	}
}

// New returns a Source. proxyName is that of plan.Settings.
func New(config *rest.Config, nodeName, proxyName string) (*Source, error) {
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("making a client for %s: %w", config.Host, err)
	}
	// The selectors only spare the transfer of what the planner would skip.
	services := "!" + plan.ProxyNameLabel
	slices := "!" + corev1.IsHeadlessService
	if proxyName != "" {
		services = plan.ProxyNameLabel + "=" + proxyName
	}
	s := &Source{pods: &localPods{node: nodeName, bySlice: map[rules.Name]map[netip.Addr]string{}}}
	s.refused = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "wakeproxy_api_refused", Help: "1 if the API server's last answer to a request was 401 or 403, and otherwise 0.",
	}, []string{"resource", "verb"})
	s.kinds = append(s.kinds,
		&kind[corev1.Service, *corev1.Service, plan.Service]{
			client: client.CoreV1().RESTClient(), refused: s.refused, resource: "services", selector: metav1.ListOptions{LabelSelector: services},
			unread: ofServices, convert: plan.ServiceOf, in: func(u *plan.Update) *map[rules.Name]*plan.Service { return &u.Services },
		},
		&kind[discoveryv1.EndpointSlice, *discoveryv1.EndpointSlice, plan.Slice]{
			client: client.DiscoveryV1().RESTClient(), refused: s.refused, resource: "endpointslices", selector: metav1.ListOptions{LabelSelector: slices},
			unread: ofSlices(nodeName), convert: s.pods.convert, in: func(u *plan.Update) *map[rules.Name]*plan.Slice { return &u.Slices },
		},
		&kind[corev1.Node, *corev1.Node, plan.Node]{
			client: client.CoreV1().RESTClient(), refused: s.refused, resource: "nodes",
			selector: metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", nodeName).String()},
			convert:  plan.NodeOf, in: func(u *plan.Update) *map[rules.Name]*plan.Node { return &u.Nodes },
		},
		&kind[networkingv1.ServiceCIDR, *networkingv1.ServiceCIDR, plan.ServiceCIDR]{
			client: client.NetworkingV1().RESTClient(), refused: s.refused, resource: "servicecidrs", optional: true,
			convert: plan.ServiceCIDROf, in: func(u *plan.Update) *map[rules.Name]*plan.ServiceCIDR { return &u.ServiceCIDRs },
		})
	return s, nil
}

// Collectors returns the source's metrics, for the caller to register.
func (s *Source) Collectors() []prometheus.Collector { return []prometheus.Collector{s.refused} }

// Run sends every change until ctx ends, and retries whatever fails. Its first call to send has
// the whole initial state.
func (s *Source) Run(ctx context.Context, send func(plan.Update)) error {
	var mu sync.Mutex
	var initial plan.Update
	unlisted := len(s.kinds)
	var wg sync.WaitGroup
	for _, k := range s.kinds {
		wg.Go(func() {
			k.follow(ctx, func(u plan.Update) {
				s.pods.update(u.Slices)
				mu.Lock()
				defer mu.Unlock()
				if unlisted > 0 {
					initial.Merge(u)
				} else {
					send(u)
				}
			}, sync.OnceFunc(func() {
				mu.Lock()
				defer mu.Unlock()
				unlisted--
				if unlisted == 0 {
					send(initial)
					initial = plan.Update{}
				}
			}))
		})
	}
	wg.Wait()
	return nil
}

// Snapshot lists everything once.
func (s *Source) Snapshot(ctx context.Context) (plan.Update, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	u := plan.NewUpdate()
	lists, ctx := errgroup.WithContext(ctx)
	for _, k := range s.kinds {
		lists.Go(func() error { return k.once(ctx, u) }) // each fills a map of its own
	}
	return u, lists.Wait()
}
