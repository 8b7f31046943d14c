package kubeproxy

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
)

const (
	replyWait = 2 * time.Second
	maxReply  = 1 << 20
)

// configz returns the configuration of a kube-proxy that is running, in the form of its page /configz.
func configz(ctx context.Context) ([]byte, error) { return get(ctx, "/configz") }

func get(ctx context.Context, path string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, replyWait)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+config.KubeProxyMetrics.String()+path, nil)
	if err != nil {
		return nil, err
	}
	// A transport follows no redirect, which could lead off the node.
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answers with status %d", request.URL, response.StatusCode)
	}
	return io.ReadAll(io.LimitReader(response.Body, maxReply))
}

// kubeProxyRuns reports whether a proxy answers where kube-proxy does.
func kubeProxyRuns(ctx context.Context) bool {
	_, err := configz(ctx)
	return err == nil
}

// kubeProxyIsCurrent reports whether kube-proxy runs, and has written its rules since it last heard of a change.
func kubeProxyIsCurrent(ctx context.Context) bool {
	page, err := get(ctx, "/metrics")
	return err == nil && showsNoBacklog(page)
}

// showsNoBacklog reads kube-proxy's metrics, which have one series for each family or one for both.
func showsNoBacklog(page []byte) bool {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	metrics, err := parser.TextToMetricFamilies(bytes.NewReader(page))
	written := map[string]float64{}
	for _, m := range metrics["kubeproxy_sync_proxy_rules_last_timestamp_seconds"].GetMetric() {
		written[fmt.Sprint(m.GetLabel())] = m.GetGauge().GetValue()
	}
	for _, m := range metrics["kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds"].GetMetric() {
		if m.GetGauge().GetValue() > written[fmt.Sprint(m.GetLabel())] {
			return false
		}
	}
	return err == nil && len(written) > 0
}
