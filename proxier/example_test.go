package proxier_test

import (
	"context"
	"fmt"
	"log"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
)

// web returns a Service and its slice.
func web(endpoints ...string) plan.Update {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Port: new(int32(8080))}},
	}
	for _, ip := range endpoints {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{ip}})
	}
	service := &corev1.Service{Spec: corev1.ServiceSpec{ClusterIP: "10.96.0.10", Ports: []corev1.ServicePort{{Port: 80}}}}
	objects := plan.NewUpdate()
	objects.Services[rules.Name{Namespace: "shop", Name: "web"}] = plan.ServiceOf(service)
	objects.Slices[rules.Name{Namespace: "shop", Name: "web-1"}] = plan.SliceOf(slice)
	return objects
}

// The planner needs no loop, no cluster and no privileges.
func Example_planAndRender() {
	planner := plan.New(plan.Settings{NodeName: "node1", MasqueradeBit: 14}, nftables.Abilities())
	planner.Apply(web("10.244.1.10", "10.244.2.10"))
	planner.Plan(time.Now())

	var text strings.Builder
	if err := nftables.Render(&text, planner.Rules()); err != nil {
		log.Fatal(err)
	}
	for line := range strings.Lines(text.String()) { // nft -f loads the whole of it
		if strings.Contains(line, "8080") {
			fmt.Println(strings.TrimSpace(line))
		}
	}
	// Output:
	// 10.96.0.10 . tcp . 80 . 0 : 10.244.1.10 . 8080, # shop/web
	// 10.96.0.10 . tcp . 80 . 1 : 10.244.2.10 . 8080, # shop/web
	// 10.96.0.10 . tcp . 80 . 2 : 10.244.1.10 . 8080, # shop/web
	// 10.96.0.10 . tcp . 80 . 3 : 10.244.2.10 . 8080, # shop/web
	// 10.96.0.10 . tcp . 80 . 4 : 10.244.1.10 . 8080, # shop/web
	// 10.96.0.10 . tcp . 80 . 5 : 10.244.2.10 . 8080, # shop/web
	// 10.96.0.10 . tcp . 80 . 6 : 10.244.1.10 . 8080, # shop/web
	// 10.96.0.10 . tcp . 80 . 7 : 10.244.2.10 . 8080, # shop/web
}

// A source sends what is put into it. The packages cluster and manifest have real ones.
type source chan plan.Update

func (s source) Run(ctx context.Context, send func(plan.Update)) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case objects := <-s:
			send(objects)
		}
	}
}

// A backend tells where each address would lead.
type backend chan string

func (b backend) Name() string { return "example" }

func (b backend) Abilities() rules.Abilities {
	return rules.Abilities{Families: []rules.Family{rules.IPv4}}
}

func (b backend) Replace(_ context.Context, set *rules.Set) error {
	for _, service := range set.Sorted() {
		b.install(service)
	}
	return nil
}

func (b backend) Update(_ context.Context, changes []rules.Change) error {
	for _, change := range changes {
		if change.New != nil {
			b.install(change.New)
		}
	}
	return nil
}

func (b backend) install(service *rules.Service) {
	for _, port := range service.Ports {
		for _, frontend := range port.Frontends {
			b <- fmt.Sprintln(service.Name, frontend.Address, frontend.Route, port.Pool(frontend.Route))
		}
	}
}

func (b backend) Watch(context.Context, func(string)) error { return nil }
func (b backend) Close() error                              { return nil }

// The loop gives a back end of your own the whole rule set once, and then what changes.
func Example_ownBackend() {
	objects := make(source)
	installed := make(backend)
	loop := proxier.New(proxier.Config{
		Source:   objects,
		Open:     func(context.Context) (rules.Backend, error) { return installed, nil },
		Settings: plan.Settings{NodeName: "node1", MasqueradeBit: 14},
	})
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		if err := loop.Run(ctx); err != nil {
			log.Fatal(err)
		}
	}()

	objects <- web("10.244.1.10", "10.244.2.10")
	fmt.Print(<-installed)
	objects <- web()
	fmt.Print(<-installed)
	// Output:
	// shop/web 10.96.0.10:80/tcp cluster [10.244.1.10:8080 10.244.2.10:8080]
	// shop/web 10.96.0.10:80/tcp refuse []
}
