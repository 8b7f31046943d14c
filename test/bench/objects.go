package main

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// maxForKubeProxy is the most Service ports that kube-proxy is given. With more, its transaction can
// lock a small machine up.
const maxForKubeProxy = 2000

// A shape is a cluster's Services, all in IPv4.
type shape struct {
	name      string
	services  int
	ports     []corev1.ServicePort
	endpoints func(service int) int
	edit      func(*lab.Service, int)
	// asleep is how many more there are, which are held and have no endpoints.
	asleep int
	// whenAsleep has further annotations for those, as keys and values.
	whenAsleep []string
}

var twoPorts = []corev1.ServicePort{
	{Name: "http", Protocol: corev1.ProtocolTCP, Port: 80},
	{Name: "metrics", Protocol: corev1.ProtocolTCP, Port: 9090, TargetPort: intstr.FromInt32(9090)},
}

func plain(services, endpoints int) shape {
	return shape{
		name: fmt.Sprintf("%d × %d", services, endpoints), services: services, ports: twoPorts,
		endpoints: func(int) int { return endpoints }, edit: func(*lab.Service, int) {},
	}
}

// mixed has mostly small Services and a few large ones, with 7.8 endpoints on average.
func mixed(services int) shape {
	s := plain(services, 0)
	s.name = fmt.Sprintf("%d of mixed sizes", services)
	s.endpoints = func(i int) int {
		rank := i * 7 % 1000
		for _, group := range []struct{ below, size int }{{450, 1}, {700, 2}, {850, 3}, {930, 8}, {980, 30}, {998, 125}} {
			if rank < group.below {
				return group.size
			}
		}
		return 1000
	}
	return s
}

func (s shape) with(name string, edit func(*lab.Service, int)) shape {
	s.name += ", " + name
	s.edit = edit
	return s
}

func (s shape) withOnePort() shape {
	s.name += ", one port"
	s.ports = s.ports[:1]
	return s
}

const (
	// podAddresses is the size of the range that pods are numbered in. The upper half is for new pods.
	podAddresses = 1 << 22
	sliceSize    = 100
)

// podIP gives each number another address, in no order.
func podIP(number int) string {
	const odd = 2654435761
	return lab.Bulk(lab.BulkCIDR, number*odd%podAddresses)
}

// pod returns an endpoint as the EndpointSlice controller writes it. One in fifty is on the node that is measured.
func pod(service string, number int) discoveryv1.Endpoint {
	node := 1 + number%50
	return discoveryv1.Endpoint{
		Addresses:  []string{podIP(number)},
		Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
		NodeName:   new(fmt.Sprint("node", node)),
		Zone:       new(string(rune('a' + (node-1)%3))),
		TargetRef:  &corev1.ObjectReference{Kind: "Pod", Namespace: "default", Name: service + "-7d9c5b6f8d-" + rand.String(5), UID: uuid.NewUUID()},
	}
}

// asControllerWrites fills a slice's endpoints in, and keeps their addresses and nodes.
func asControllerWrites(slice *discoveryv1.EndpointSlice) {
	for i, given := range slice.Endpoints {
		slice.Endpoints[i] = pod(slice.Name, i)
		slice.Endpoints[i].Addresses = given.Addresses
		slice.Endpoints[i].NodeName = given.NodeName
		slice.Endpoints[i].TargetRef.Namespace = slice.Namespace
	}
}

func (s shape) service(i int) lab.Service {
	name := fmt.Sprint("s", i)
	out := lab.Service{
		Name: name, IP: s.address(i).Addr().String(), Only: corev1.IPv4Protocol, Ports: s.ports,
		Labels: map[string]string{"app.kubernetes.io/name": name, "app.kubernetes.io/managed-by": "Helm"},
	}.Annotated("meta.helm.sh/release-name", name, "meta.helm.sh/release-namespace", "default")
	out.Edit = func(o *corev1.Service) {
		o.Spec.Selector = map[string]string{"app.kubernetes.io/name": name}
		o.ManagedFields = managedBy("helm", o.APIVersion, serviceFields)
	}
	if i >= s.services {
		return out.Annotated(annotation.Unidle, "true").Annotated(s.whenAsleep...)
	}
	for j := range s.endpoints(i) {
		out.Endpoints = append(out.Endpoints, fmt.Sprint("10.0.0.0 slice=-", j/sliceSize)) // EditSlice gives each its address
	}
	number := 1 + i*(podAddresses/2/s.services|1)
	out.EditSlice = func(slice *discoveryv1.EndpointSlice) {
		for j := range slice.Endpoints {
			slice.Endpoints[j] = pod(name, number)
			number++
		}
		slice.GenerateName = name + "-"
		slice.Labels[discoveryv1.LabelManagedBy] = "endpointslice-controller.k8s.io"
		slice.OwnerReferences = []metav1.OwnerReference{
			{APIVersion: "v1", Kind: "Service", Name: name, UID: uuid.NewUUID(), Controller: new(true), BlockOwnerDeletion: new(true)},
		}
		slice.ManagedFields = managedBy(sliceManager, slice.APIVersion, fmt.Sprintf(sliceFields, slice.OwnerReferences[0].UID))
		markTriggered(slice)
	}
	s.edit(&out, i)
	return out
}

func markTriggered(slice *discoveryv1.EndpointSlice) {
	slice.Annotations = map[string]string{corev1.EndpointsLastChangeTriggerTime: time.Now().UTC().Format(time.RFC3339)}
}

const (
	sliceManager = "kube-controller-manager"

	labelFields = `"f:labels":{".":{},"f:app.kubernetes.io/managed-by":{},"f:app.kubernetes.io/name":{}`
	portFields  = `{".":{},"f:name":{},"f:port":{},"f:protocol":{},"f:targetPort":{}}`

	serviceFields = `{"f:metadata":{"f:annotations":{".":{},"f:meta.helm.sh/release-name":{},"f:meta.helm.sh/release-namespace":{}},` + labelFields + `}},` +
		`"f:spec":{"f:internalTrafficPolicy":{},"f:ports":{".":{},"k:{\"port\":80,\"protocol\":\"TCP\"}":` + portFields +
		`,"k:{\"port\":9090,\"protocol\":\"TCP\"}":` + portFields + `},"f:selector":{},"f:sessionAffinity":{},"f:type":{}}}`
	sliceFields = `{"f:addressType":{},"f:endpoints":{},"f:metadata":{"f:annotations":{".":{},"f:endpoints.kubernetes.io/last-change-trigger-time":{}},` +
		`"f:generateName":{},` + labelFields + `,"f:endpointslice.kubernetes.io/managed-by":{},"f:kubernetes.io/service-name":{}},` +
		`"f:ownerReferences":{".":{},"k:{\"uid\":\"%s\"}":{}}},"f:ports":{}}`
)

func managedBy(manager, apiVersion, fields string) []metav1.ManagedFieldsEntry {
	return []metav1.ManagedFieldsEntry{{
		Manager: manager, Operation: metav1.ManagedFieldsOperationUpdate, APIVersion: apiVersion,
		Time: new(metav1.Now()), FieldsType: "FieldsV1", FieldsV1: &metav1.FieldsV1{Raw: []byte(fields)},
	}}
}
