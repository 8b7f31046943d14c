package lab

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
)

// The ports of the pods that the lab runs. Unlike 8080 they answer only while a pod is there.
const PodPort, PodHTTPPort = 9000, 9080

// Annotations of a pod template: the node to run on, and that the pod never starts.
const OnNode, NeverStarts = "lab/node", "lab/never-starts"

// RunWorkloads starts the real kube-controller-manager, and stands in for the scheduler and the
// kubelets: it binds each pod, starts its listeners, reports it ready, and finishes its deletion.
func (c *Cluster) RunWorkloads(t T, n *Network) {
	Need(t, "kube-controller-manager")
	manager := Self().start(t, Command{Args: []string{
		"kube-controller-manager", "--kubeconfig", c.Admin, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000",
		"--controllers=deployment,replicaset,statefulset,endpointslice,garbagecollector",
	}})
	t.Cleanup(manager.Kill)
	ctx, stop := context.WithCancel(context.Background())
	k := &kubelet{t: t, cluster: c, network: n, running: map[types.UID]func(){}, taken: map[netip.Addr]bool{}}
	informer := Informer(c.CoreV1().RESTClient(), "pods", &corev1.Pod{})
	changed := func(o any) { k.sync(ctx, o.(*corev1.Pod)) }
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: changed, UpdateFunc: func(_, o any) { changed(o) }, DeleteFunc: func(o any) {
		if pod, ok := o.(*corev1.Pod); ok {
			k.stop(pod)
		}
	}})
	Must(t, err)
	done := make(chan struct{})
	go func() {
		defer close(done)
		informer.RunWithContext(ctx)
	}()
	t.Cleanup(func() {
		stop()
		<-done
		k.requests.Wait()
		for _, stopPod := range k.running {
			stopPod()
		}
	})
}

type kubelet struct {
	t       T
	cluster *Cluster
	network *Network
	running map[types.UID]func()
	taken   map[netip.Addr]bool
	turn    int
	// requests are not waited for, or each pod would wait for all before it on a busy machine.
	requests sync.WaitGroup
}

func (k *kubelet) stop(pod *corev1.Pod) {
	if stop := k.running[pod.UID]; stop != nil {
		stop()
		delete(k.running, pod.UID)
	}
}

// sync ignores the API's errors: each comes of a pod that has changed, and so is synced again.
func (k *kubelet) sync(ctx context.Context, pod *corev1.Pod) {
	api := k.cluster.CoreV1().Pods(pod.Namespace)
	switch {
	case pod.DeletionTimestamp != nil:
		k.stop(pod) // at once, with no grace: the hardest case for a proxy
		now := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &pod.UID}}
		k.requests.Go(func() { _ = api.Delete(ctx, pod.Name, now) })
	case pod.Annotations[NeverStarts] != "":
	case pod.Spec.NodeName == "":
		node := pod.Annotations[OnNode]
		k.turn++
		if node == "" {
			node = k.network.Nodes[k.turn%2].Name
		}
		binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name, UID: pod.UID}, Target: corev1.ObjectReference{Name: node}}
		k.requests.Go(func() { _ = api.Bind(ctx, binding, Create) })
	case pod.Status.Phase != corev1.PodRunning:
		k.stop(pod)
		pod = pod.DeepCopy()
		ip := k.start(pod)
		pod.Status = corev1.PodStatus{
			Phase: corev1.PodRunning, PodIP: ip.String(), PodIPs: []corev1.PodIP{{IP: ip.String()}, {IP: Six(ip).String()}},
			Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}},
		}
		k.requests.Go(func() { _, _ = api.UpdateStatus(ctx, pod, Update) })
	}
}

func (k *kubelet) start(pod *corev1.Pod) (ip netip.Addr) {
	number := pod.Spec.NodeName[len("node")] - '0'
	for ; !ip.IsValid() || k.taken[ip]; k.turn++ {
		ip = netip.AddrFrom4([4]byte{10, 244, number, byte(32 + k.turn%220)})
	}
	k.taken[ip] = true
	web := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello from ", pod.Name) })}
	var listeners []net.Listener
	for _, a := range []netip.Addr{ip, Six(ip)} {
		for port, serve := range map[uint16]func(net.Listener){PodPort: Echo, PodHTTPPort: func(l net.Listener) { _ = web.Serve(l) }} {
			k.network.Nodes[number-1].Endpoints.Do(func() {
				if l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(a, port))); err != nil {
					k.t.Errorf("starting pod %s: %v", pod.Name, err)
				} else {
					listeners = append(listeners, l)
					go serve(l)
				}
			})
		}
	}
	k.running[pod.UID] = func() {
		for _, l := range listeners {
			_ = l.Close()
		}
		_ = web.Close()
		delete(k.taken, ip)
	}
	return ip
}

// Deployment returns a workload whose pods have the label app, with its name as the value.
func Deployment(name string, replicas int32, podAnnotations map[string]string) *appsv1.Deployment {
	labels := map[string]string{"app": name}
	return &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: appsv1.DeploymentSpec{
			Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: labels, Annotations: podAnnotations},
				Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "server", Image: "lab"}}},
			},
		},
	}
}

// Selecting returns the Service with a selector for a workload, and TCP ports 80 and 81 (HTTP).
func (s Service) Selecting(workload string) Service {
	s.Ports = []corev1.ServicePort{{Name: "echo", Port: 80, Protocol: "TCP"}, {Name: "http", Port: 81, Protocol: "TCP"}}
	s.Ports[0].TargetPort.IntVal, s.Ports[1].TargetPort.IntVal = PodPort, PodHTTPPort
	s.Edit = func(o *corev1.Service) { o.Spec.Selector = map[string]string{"app": workload} }
	return s
}

// StartController starts wakeproxy controller, with the role that deploy/ gives it and with no
// capabilities. server is the API server's address, or a proxy's.
func (c *Cluster) StartController(t T, server string, flags ...string) (p *Process, address string) {
	address = fmt.Sprint("127.0.0.1:", freePort())
	args := []string{cmp.Or(c.Controller, raceBinary()), "controller", "--kubeconfig", c.Kubeconfig(t, server, c.AccountToken(t, "wakeproxy-controller")), "--metrics-bind-address", address}
	return Self().Start(t, Command{Args: append(args, flags...), Capabilities: []uintptr{}}), "http://" + address
}
