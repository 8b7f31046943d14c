package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// wantedPlaceholders returns, for a Service that sleeps, a slice for each of its cluster IPs with
// that IP as the one endpoint. An ingress controller dials endpoints, and is so led to the hold.
func (s *service) wantedPlaceholders() (wanted []*discoveryv1.EndpointSlice) {
	if !s.policy.State.Own || s.policy.NoPlaceholder {
		return nil
	}
	for _, text := range s.Spec.ClusterIPs {
		ip, ok := plan.ParseIP(text)
		if !ok {
			continue
		}
		family := rules.FamilyOf(ip).String()
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Name:            s.Name + "-wakeproxy-" + strings.ToLower(family),
				Labels:          map[string]string{discoveryv1.LabelServiceName: s.Name, discoveryv1.LabelManagedBy: plan.ManagedBy},
				OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Service", Name: s.Name, UID: s.UID, Controller: new(true)}},
			},
			AddressType: discoveryv1.AddressType(family),
			Endpoints: []discoveryv1.Endpoint{{
				Addresses:  []string{ip.String()},
				Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
			}},
		}
		for _, p := range s.Spec.Ports {
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: &p.Port, AppProtocol: p.AppProtocol})
		}
		wanted = append(wanted, slice)
	}
	return wanted
}

func samePlaceholder(a, b *discoveryv1.EndpointSlice) bool {
	same := equality.Semantic.DeepEqual
	return a.Name == b.Name && same(a.Ports, b.Ports) && same(a.Endpoints, b.Endpoints) && same(a.OwnerReferences, b.OwnerReferences)
}

// placeholderChanges returns the slices to write, and the names of those to delete.
func (s *service) placeholderChanges() (write []*discoveryv1.EndpointSlice, remove []string) {
	write = s.wantedPlaceholders()
	for _, have := range s.placeholders {
		i := slices.IndexFunc(write, func(want *discoveryv1.EndpointSlice) bool { return want.Name == have.Name })
		if i < 0 {
			remove = append(remove, have.Name)
		} else if write[i].ResourceVersion = have.ResourceVersion; samePlaceholder(have, write[i]) {
			write = slices.Delete(write, i, i+1)
		}
	}
	return write, remove
}

func (s *service) placeholdersAreCurrent() bool {
	write, remove := s.placeholderChanges()
	return len(write)+len(remove) == 0
}

func (c *Client) syncPlaceholders(ctx context.Context, s *service) error {
	write, remove := s.placeholderChanges()
	return c.changePlaceholders(ctx, s, write, remove)
}

func (c *Client) removePlaceholders(ctx context.Context, s *service) error {
	var names []string
	for _, slice := range s.placeholders {
		names = append(names, slice.Name)
	}
	return c.changePlaceholders(ctx, s, nil, names)
}

func (c *Client) changePlaceholders(ctx context.Context, s *service, write []*discoveryv1.EndpointSlice, remove []string) (failed error) {
	api := c.api.DiscoveryV1().EndpointSlices(s.Namespace)
	for _, slice := range write {
		var err error
		if slice.ResourceVersion == "" {
			_, err = api.Create(ctx, slice, metav1.CreateOptions{})
		} else {
			_, err = api.Update(ctx, slice, metav1.UpdateOptions{})
		}
		failed = errors.Join(failed, err)
	}
	for _, name := range remove {
		if err := api.Delete(ctx, name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
			failed = errors.Join(failed, err)
		}
	}
	if failed != nil {
		return fmt.Errorf("writing the placeholder of Service %s: %w", s.key, failed)
	}
	return nil
}
