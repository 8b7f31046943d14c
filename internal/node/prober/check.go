package prober

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	dialTimeout = time.Second
	// tryTimeout is for all the probes and ports of one endpoint together.
	tryTimeout = 5 * time.Second
	// maxRequests is kubelet's bound on one probe with its redirects.
	maxRequests = 10
)

var dialer = net.Dialer{Timeout: dialTimeout}

// client uses no proxy. Like kubelet, it does not check a pod's certificate, and follows redirects only within the pod.
var client = &http.Client{
	Transport: &http.Transport{
		DialContext:            dialer.DialContext,
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
		DisableKeepAlives:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: 64 << 10,
	},
	CheckRedirect: func(next *http.Request, earlier []*http.Request) error {
		switch {
		case next.URL.Hostname() != earlier[0].URL.Hostname():
			return http.ErrUseLastResponse
		case len(earlier) >= maxRequests:
			return errors.New("it redirects too often")
		}
		return nil
	},
}

// passing returns the addresses of a target that pass. Those in standing are not tried again, and show that
// the probes have passed.
func passing(ctx context.Context, t plan.ProbeTarget, standing []rules.Address) (passed []rules.Address) {
	ctx, cancel := context.WithTimeout(ctx, tryTimeout)
	defer cancel()
	fails := func(p annotation.Probe) bool {
		err := check(ctx, t.IP, p)
		if err != nil {
			klog.V(4).InfoS("A starting endpoint does not pass yet", "endpoint", t.IP, "err", err)
		}
		return err != nil
	}
	if len(standing) == 0 && slices.ContainsFunc(t.Probes, fails) {
		return nil
	}
	for _, a := range t.Addresses {
		if a.Protocol != rules.TCP || slices.Contains(standing, a) || !fails(annotation.Probe{Scheme: annotation.TCP, Port: a.Port}) {
			passed = append(passed, a)
		}
	}
	return passed
}

func check(ctx context.Context, ip netip.Addr, p annotation.Probe) error {
	to := netip.AddrPortFrom(ip, p.Port)
	if p.Scheme == annotation.TCP {
		conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, to)
		if err != nil {
			return err
		}
		return conn.Close()
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("%s://%s%s", p.Scheme, to, p.Path), nil)
	if err != nil {
		return err
	}
	// Applications know a probe by this prefix, and keep it out of their logs.
	request.Header = http.Header{"User-Agent": {"kube-probe/wakeproxy"}, "Accept": {"*/*"}}
	maps.Copy(request.Header, p.Headers)
	request.Host = p.Headers.Get("Host")
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode < http.StatusOK || response.StatusCode >= http.StatusBadRequest {
		return fmt.Errorf("the status is %d", response.StatusCode)
	}
	return nil
}
