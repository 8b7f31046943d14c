package unidler_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
	"github.com/wakeproxy/wakeproxy/unidler"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A request to a Service with no endpoints waits until it has one. This installs rules, so run it in a
// network namespace of its own, as the tests do.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	web := rules.Name{Namespace: "shop", Name: "web"}
	webAddress := netip.MustParseAddrPort("127.96.0.10:80")
	unidlerAddress := netip.MustParseAddrPort("127.0.0.1:10276")

	calls := make(chan unidler.Call, 10)
	u := unidler.New(unidler.Config{
		PerService: 10, PerNode: 100, Descriptors: 200,
		Call: func(_ context.Context, call unidler.Call) error {
			calls <- call
			return nil
		},
	})
	defer u.Close()
	listener, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(unidlerAddress))
	check(err)
	go u.ServePort(ctx, listener)

	backend, err := nftables.New([]rules.Family{rules.IPv4})
	check(err)
	defer backend.Close()
	node := rules.Node{Mark: 1 << 14, Stacks: []rules.Stack{{Family: rules.IPv4, Unidler: unidlerAddress}}}

	// commit does what a proxier.Loop and its Observer would.
	commit := func(hold rules.Hold, route rules.Route, endpoints ...netip.AddrPort) {
		ports := []rules.Port{{
			Protocol: rules.TCP, Hold: hold, Cluster: endpoints,
			Frontends: []rules.Frontend{{Address: rules.AddressOf(rules.TCP, webAddress), Route: route}},
		}}
		changes := unidler.Changes{web: {Ports: ports, HoldTimeout: time.Minute}}
		u.Committing(changes)
		check(backend.Replace(ctx, &rules.Set{Node: node, Services: map[rules.Name]*rules.Service{web: {Name: web, Ports: ports}}}))
		u.Committed(changes)
	}
	commit(rules.Relay, rules.Refuse)

	pod := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello from the pod") }))
	defer pod.Close()
	woken := make(chan struct{})
	go func() {
		defer close(woken)
		fmt.Println((<-calls).Service, "needs pods")
		commit(rules.NoHold, rules.ToCluster, netip.MustParseAddrPort(pod.Listener.Addr().String()))
	}()

	response, err := http.Get("http://" + webAddress.String())
	check(err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	check(err)
	<-woken
	fmt.Println(string(answer))
	// Output:
	// shop/web needs pods
	// hello from the pod
}
