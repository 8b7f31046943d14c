package healthcheck_test

import (
	"context"
	"fmt"
	"log"
	"net/http"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A load balancer asks each node whether it has endpoints of a Service, and how many.
func Example() {
	ports := healthcheck.NewPorts(
		func() healthcheck.Proxy { return healthcheck.Proxy{Live: true} },
		func(s healthcheck.Service, err error) { log.Println(s.Name, err) },
	)
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() { _ = ports.Run(ctx) }()
	ports.SetStacks([]rules.Stack{{Family: rules.IPv4}})

	for _, endpoints := range []int{2, 0} {
		ports.Update(healthcheck.Service{
			Name:      rules.Name{Namespace: "shop", Name: "web"},
			Port:      32000,
			Endpoints: map[rules.Family]int{rules.IPv4: endpoints},
		})
		response, err := http.Get("http://127.0.0.1:32000/healthz")
		if err != nil {
			log.Println(err)
			return
		}
		response.Body.Close()
		fmt.Println(response.Status, "weight", response.Header.Get("X-Load-Balancing-Endpoint-Weight"))
	}
	// Output:
	// 200 OK weight 2
	// 503 Service Unavailable weight 0
}
