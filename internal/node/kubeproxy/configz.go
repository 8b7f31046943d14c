package kubeproxy

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
)

const (
	replyWait = 2 * time.Second
	maxReply  = 1 << 20
)

// configz returns the configuration of a kube-proxy that is running, in the form of its page /configz.
func configz(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, replyWait)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+config.KubeProxyMetrics.String()+"/configz", nil)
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
