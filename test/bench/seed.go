package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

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
