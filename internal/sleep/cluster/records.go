package cluster

import (
	"context"
	"encoding/json"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
)

// recordParts are read each by itself, so that a value which the schema admits and Go does not costs no count.
type recordParts struct{ Metadata, Spec, Status json.RawMessage }

func (p recordParts) read() *record.SleepGroup {
	r := &record.SleepGroup{}
	// The Services' annotations make up for what is lost.
	_, _, _ = json.Unmarshal(p.Metadata, &r.ObjectMeta), json.Unmarshal(p.Spec, &r.Spec), json.Unmarshal(p.Status, &r.Status)
	return r
}

func readRecord(o *unstructured.Unstructured) *record.SleepGroup {
	part := func(name string) json.RawMessage {
		text, _ := json.Marshal(o.Object[name]) // it has come from JSON
		return text
	}
	return recordParts{part("metadata"), part("spec"), part("status")}.read()
}

// ListRecords returns those of one namespace or, for "", of all. It is several times faster than a List of Records,
// and holds the whole reply in memory.
func (a *API) ListRecords(ctx context.Context, namespace string) (records []*record.SleepGroup, err error) {
	var list struct{ Items []recordParts }
	if err := receive(ctx, a.request(http.MethodGet, record.Resource, namespace), runtime.ContentTypeJSON, &list); err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	for _, item := range list.Items {
		records = append(records, item.read())
	}
	return records, nil
}
