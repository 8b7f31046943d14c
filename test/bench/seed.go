package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// maxForKubeProxy is the most Services that kube-proxy is given. With more, its transaction can
// lock a small machine up.
const maxForKubeProxy = 2000

// A shape is a cluster's Services. Each has one TCP port over IPv4.
type shape struct {
	name      string
	services  int
	endpoints func(service int) int
	edit      func(*lab.Service, int)
	// asleep is how many more there are, which are held and have no endpoints.
	asleep int
}

func plain(services, endpoints int) shape {
	return shape{fmt.Sprintf("%d × %d", services, endpoints), services, func(int) int { return endpoints }, func(*lab.Service, int) {}, 0}
}

// stride leaves each Service's endpoints a range of their own. Changes move them past all of those.
const stride, spare = 256, 3 << 20

func (s shape) service(i int) lab.Service {
	out := lab.Service{Name: fmt.Sprint("s", i), IP: lab.Bulk(lab.ServiceCIDR, 256+i), Only: corev1.IPv4Protocol, Ports: lab.TCPOnly, EditSlice: asControllerWrites}
	if i >= s.services {
		return out.Annotated(annotation.Unidle, "true")
	}
	step := min(stride, spare/s.services)
	for j := range s.endpoints(i) {
		// One endpoint in fifty is on this node, and a slice has a hundred at most.
		out.Endpoints = append(out.Endpoints, fmt.Sprintf("%s on=node%d slice=-%d", lab.Bulk(lab.BulkCIDR, 1+i*step+j), 1+(i*7+j)%50, j/100))
	}
	s.edit(&out, i)
	return out
}

func asControllerWrites(s *discoveryv1.EndpointSlice) {
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		e.Conditions, e.Zone = discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)}, new("a")
		e.TargetRef = &corev1.ObjectReference{Kind: "Pod", Namespace: s.Namespace, Name: fmt.Sprintf("%s-7d9c5b6f8d-%05d", s.Name, i), UID: uuid.NewUUID()}
	}
}

// cluster starts a control plane with the shape's objects.
func (s shape) cluster(t lab.T) *lab.Cluster {
	progress(t, "%s: starting the control plane", s.name)
	return lab.NewSeededCluster(t, func(etcd string) {
		seed(t, etcd, func(into *seeder) {
			for i := range s.services + s.asleep {
				into.storeService(s.service(i))
			}
		})
	})
}

// A seeder puts objects straight into etcd, as the API server would store them: creating 30,000 Services
// through it takes over ten minutes.
type seeder struct {
	t    lab.T
	puts []map[string]put
}

type put struct {
	Key   []byte `json:"key"`
	Value []byte `json:"value"`
}

var encoder = protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)

func (s *seeder) store(resource string, object runtime.Object) {
	m := object.(metav1.Object)
	m.SetUID(uuid.NewUUID())
	m.SetCreationTimestamp(metav1.Now())
	value, err := runtime.Encode(encoder, object)
	lab.Must(s.t, err)
	key := strings.ReplaceAll(fmt.Sprintf("/registry/%s/%s/%s", resource, m.GetNamespace(), m.GetName()), "//", "/")
	s.puts = append(s.puts, map[string]put{"request_put": {[]byte(key), value}})
}

func (s *seeder) storeService(service lab.Service) {
	object := service.Object()
	s.store("services/specs", object)
	s.store("ipaddresses", &networkingv1.IPAddress{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "IPAddress"},
		ObjectMeta: metav1.ObjectMeta{Name: service.IP, Labels: map[string]string{networkingv1.LabelIPAddressFamily: "IPv4", networkingv1.LabelManagedBy: "ipallocator.k8s.io"}},
		Spec:       networkingv1.IPAddressSpec{ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: object.Namespace, Name: object.Name}},
	})
	for _, slice := range service.Slices() {
		s.store("endpointslices", slice)
	}
}

func seed(t lab.T, etcd string, fill func(*seeder)) {
	s := &seeder{t: t}
	fill(s)
	for batch := range slices.Chunk(s.puts, 64) {
		body := lab.JSON(map[string][]map[string]put{"success": batch})
		lab.Eventually(t, func() error {
			reply, err := http.Post(etcd+"/v3/kv/txn", "application/json", bytes.NewBufferString(body))
			if err != nil {
				return err
			}
			defer reply.Body.Close()
			text, _ := io.ReadAll(reply.Body)
			return lab.Page{Code: reply.StatusCode, Body: string(text)}.Is(http.StatusOK)
		})
	}
}
