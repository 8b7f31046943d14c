package healthcheck

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

const closed = "closed"

// A node has Ports in both families, on all addresses.
type node struct {
	*Ports
	stuck    atomic.Bool
	warnings atomic.Int32
	stop     func()
}

func newNode(t *testing.T) *node {
	n := &node{}
	n.Ports = NewPorts(func() Proxy { return Proxy{Live: !n.stuck.Load()} }, func(Service, error) { n.warnings.Add(1) })
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = n.Run(ctx) })
	n.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(n.stop)
	n.SetStacks([]rules.Stack{{Family: rules.IPv4}, {Family: rules.IPv6}})
	return n
}

func ipv4(name string, port uint16, endpoints int) Service {
	return Service{Name: rules.Name{Namespace: "shop", Name: name}, Port: port, Endpoints: map[rules.Family]int{rules.IPv4: endpoints}}
}

// probe returns the status, the Service and its number of endpoints.
func probe(address string) string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + address + "/any/path")
	if errors.Is(err, syscall.ECONNREFUSED) {
		return closed
	}
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	var body struct {
		Service        rules.Name
		LocalEndpoints int
	}
	if err := json.NewDecoder(response.Body).Decode(&body); err != nil {
		return err.Error()
	}
	return fmt.Sprint(response.StatusCode, " ", body.Service.Name, " ", body.LocalEndpoints)
}

func expect(t *testing.T, address, want string) {
	t.Helper()
	if got := probe(address); got != want {
		t.Errorf("%s: got %s, want %s", address, got, want)
	}
}

func TestEachFamilyHasItsOwnAnswer(t *testing.T) {
	n := newNode(t)
	web := ipv4("web", 30001, 2)
	n.Update(web)
	expect(t, "127.0.0.1:30001", "200 web 2")
	expect(t, "[::1]:30001", closed)
	web.Endpoints = map[rules.Family]int{rules.IPv4: 2, rules.IPv6: 0}
	n.Update(web)
	expect(t, "[::1]:30001", "503 web 0")
	n.stuck.Store(true)
	expect(t, "127.0.0.1:30001", "503 web 2")
}

func TestTwoServicesSwapPortsInOneUpdate(t *testing.T) {
	n := newNode(t)
	n.Update(ipv4("a", 30002, 1), ipv4("b", 30003, 2))
	n.Update(ipv4("a", 30003, 1), ipv4("b", 30002, 2))
	expect(t, "127.0.0.1:30002", "200 b 2")
	expect(t, "127.0.0.1:30003", "200 a 1")
	n.Update(Service{Name: ipv4("a", 0, 0).Name})
	expect(t, "127.0.0.1:30003", closed)
	if n.warnings.Load() != 0 {
		t.Error("it took its own port for busy")
	}
}

func TestPortsFollowTheNodePortAddresses(t *testing.T) {
	n := newNode(t)
	n.Update(ipv4("web", 30004, 1))
	expect(t, "127.0.0.2:30004", "200 web 1")
	n.SetStacks([]rules.Stack{{Family: rules.IPv4, NodePorts: []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")}}})
	expect(t, "127.0.0.1:30004", "200 web 1")
	expect(t, "127.0.0.2:30004", closed)
}

func TestABusyPortIsReportedOnceAndTakenWhenFree(t *testing.T) {
	other, err := net.Listen("tcp4", ":30005")
	if err != nil {
		t.Fatal(err)
	}
	n := newNode(t)
	n.Update(ipv4("web", 30005, 1))
	n.Update(ipv4("web", 30005, 2))
	other.Close()
	for deadline := time.Now().Add(time.Minute); probe("127.0.0.1:30005") == closed && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	expect(t, "127.0.0.1:30005", "200 web 2")
	if got := n.warnings.Load(); got != 1 {
		t.Errorf("it warned %d times", got)
	}
}

func TestNoPortIsOpenAfterTheEnd(t *testing.T) {
	// The end races with the start of serving the port.
	for range 200 {
		n := newNode(t)
		n.Update(ipv4("web", 30006, 1))
		n.stop()
		expect(t, "127.0.0.1:30006", closed)
		n.Update(ipv4("late", 30007, 1))
		expect(t, "127.0.0.1:30007", closed)
	}
}
