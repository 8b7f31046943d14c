package cluster

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

func encodedList(t testing.TB, names ...string) []byte {
	list := &corev1.ServiceList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceList"}, ListMeta: metav1.ListMeta{ResourceVersion: "7"}}
	for _, name := range names {
		list.Items = append(list.Items, corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: "1"}})
	}
	encoded, err := runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), list)
	if err != nil {
		t.Fatal(err)
	}
	return encoded
}

func TestAnItemKeepsNothingOfTheOneBefore(t *testing.T) {
	list := &discoveryv1.EndpointSliceList{TypeMeta: metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSliceList"}}
	list.Items = []discoveryv1.EndpointSlice{
		{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"a": "b"}}, Ports: []discoveryv1.EndpointPort{{}},
			Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"10.0.0.1"}, NodeName: new("node1")}, {}},
		},
		{Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"10.0.0.2"}}}},
	}
	encoded, err := runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), list)
	if err != nil {
		t.Fatal(err)
	}
	var got []discoveryv1.EndpointSlice
	err = decodeList(bytes.NewReader(encoded), pruning{}, &metav1.ListMeta{}, func(s *discoveryv1.EndpointSlice) { got = append(got, *s.DeepCopy()) })
	if err != nil || !reflect.DeepEqual(got, list.Items) {
		t.Errorf("got %v, %v", got, err)
	}
}

func decodeNames(encoded []byte) (string, error) {
	var meta metav1.ListMeta
	var names []string
	err := decodeList(bytes.NewReader(encoded), ofServices, &meta, func(s *corev1.Service) { names = append(names, s.Name) })
	return fmt.Sprint(meta.ResourceVersion, names), err
}

const jsonList = `{"apiVersion":"v1","items":[{"metadata":{"name":"a"}},{"metadata":{"name":"b"}},{"metadata":{"name":"c"}}],` +
	`"kind":"ServiceList","metadata":{"resourceVersion":"7"}}`

func TestAListThatIsCutShortIsNeverTakenForWhole(t *testing.T) {
	for _, encoded := range [][]byte{encodedList(t, "a", "b", "c"), []byte(jsonList)} {
		for size := range len(encoded) + 1 {
			if got, err := decodeNames(encoded[:size]); err == nil && got != "7[a b c]" || err != nil && size == len(encoded) {
				t.Errorf("%d of %d bytes gave %s, %v", size, len(encoded), got, err)
			}
		}
	}
}

func TestOnlyAListIsTakenForOne(t *testing.T) {
	for reply, isList := range map[string]bool{
		`{"kind":"ServiceList","items":null}`:  true,
		`{"kind":"ServiceList","items":{}}`:    false,
		`{"kind":"Status","status":"Failure"}`: false,
		`{}`:                                   false,
		`null`:                                 false,
		`<html>Sign in</html>`:                 false,
	} {
		if _, err := decodeNames([]byte(reply)); (err == nil) != isList {
			t.Errorf("%s gave the error %v", reply, err)
		}
	}
}

func FuzzDecodeList(f *testing.F) {
	f.Add(encodedList(f, "a", "b"))
	f.Add([]byte(jsonList))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		_, err := decodeNames(encoded)
		if err == nil && !bytes.HasPrefix(encoded, []byte(protobufMagic)) && !bytes.HasPrefix(bytes.TrimSpace(encoded), []byte("{")) {
			t.Error("it took something else for a list")
		}
	})
}

// A server from before 1.33 has no ServiceCIDRs, and an older role leaves them out.
func TestServiceCIDRsAreOptional(t *testing.T) {
	for _, code := range []int{http.StatusNotFound, http.StatusForbidden} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case strings.HasSuffix(r.URL.Path, "/servicecidrs"):
				w.WriteHeader(code)
			case r.URL.Query().Has("watch"):
				<-r.Context().Done()
			case strings.HasSuffix(r.URL.Path, "/services"):
				_, _ = w.Write(encodedList(t, "web"))
			default:
				_, _ = w.Write(encodedList(t))
			}
		}))
		source, err := New(&rest.Config{Host: server.URL}, "node1", "")
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		services := 0
		if err := source.Run(ctx, func(u plan.Update) { services += len(u.Services); cancel() }); err != nil || services != 1 {
			t.Errorf("with status %d it sent %d Services, and returned %v", code, services, err)
		}
		server.Close()
	}
}
