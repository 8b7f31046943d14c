package main

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A waker is a trial with Services that are held.
type waker struct {
	*trial
	ctx context.Context
}

const reportInterval = 2 * time.Second

func wake(t *lab.Script) {
	s := plain(maxForKubeProxy, 10)
	c := s.cluster(t)
	c.Deploy(t)
	w := waker{begin(t, c, lab.NFTables, fmt.Sprint("--report-interval=", reportInterval)), context.Background()}
	header("Waking, at "+s.name+" with nftables", "", "measured", "against", "ratio")
	ordinary, _ := w.changes(30)
	without := w.roundTrip()
	for _, way := range []string{"relay", "packet"} {
		release := w.release(way)
		row("slice write to the answer on a held connection ("+way+")", show(release), "an ordinary change, "+show(ordinary), times(release, ordinary))
	}
	row("the agent's memory for each held connection (packet)", fmt.Sprintf("%.1f KiB", w.heldMemory()/1024), "", "")
	const count = 8000
	relayConnect, relayAll := w.burst("relay", count)
	connect, all := w.burst("packet", count)
	row("connecting to a Service that sleeps (packet)", show(connect), "the relay, "+show(relayConnect), times(connect, relayConnect))
	row(fmt.Sprint(count, " held connections, from the slice write until all are answered (packet)"), show(all), "the relay, "+show(relayAll), times(all, relayAll))
	w.throughputs()
	with := w.roundTrip()
	row("round trip of an open connection, on a node where Services may sleep", show(with), "where none may, "+show(without), fmt.Sprintf("%.2f×", float64(with)/float64(without)))
	w.scaling()
}

func (w waker) sleeper(i int, annotations ...string) lab.Service {
	return lab.Service{Name: fmt.Sprint("z", i), Namespace: "kube-public", IP: lab.Bulk(lab.ServiceCIDR, 1<<16+i), Only: corev1.IPv4Protocol, Ports: lab.TCPOnly}.
		Annotated(annotation.Unidle, "true").Annotated(annotations...)
}

func (w waker) awaitWaiting(s lab.Service, count int) {
	w.agent.AwaitMetric(w.t, fmt.Sprintf(`wakeproxy_hold_waiting{namespace=%q,service=%q}`, s.Namespace, s.Name), float64(count))
}

func (w waker) dial(s lab.Service) net.Conn {
	conn, err := w.network.Pod().Patient().Dial(rules.TCP, lab.At(s.IP+":80"))
	lab.Must(w.t, err)
	return conn
}

// release times a held connection from the API server's answer to the slice write.
func (w waker) release(way string) time.Duration {
	progress(w.t, "releasing: %s", way)
	return timed(40, func(int) time.Duration {
		s := w.sleeper(1000+int(w.newPods.Add(1)), annotation.Hold, way)
		w.Put(w.t, s)
		w.awaitWaiting(s, 0)
		result := w.network.Pod().Patient().Start(lab.TCP, lab.At(s.IP+":80"))
		w.awaitWaiting(s, 1)
		time.Sleep(50 * time.Millisecond)
		_, err := w.DiscoveryV1().EndpointSlices(s.Namespace).Create(w.ctx, s.With("10.244.1.10").Slices()[0], lab.Create)
		start := time.Now()
		lab.Must(w.t, err)
		lab.Must(w.t, (<-result).Is(lab.Answered))
		defer w.Delete(w.t, s)
		return time.Since(start)
	})
}

func (w waker) heldMemory() float64 {
	const count = 8000
	s := w.sleeper(901)
	w.Put(w.t, s)
	w.awaitWaiting(s, 0)
	before := lab.Memory(w.agent.PID(), "VmRSS")
	for range count {
		defer w.dial(s).Close()
	}
	w.awaitWaiting(s, count)
	defer w.Delete(w.t, s)
	return float64(lab.Memory(w.agent.PID(), "VmRSS")-before) / count
}

// scaling times the controller. No pods are started: that time is not wakeproxy's.
func (w waker) scaling() {
	const single, together = 30, 200
	progress(w.t, "scaling")
	deployments := w.AppsV1().Deployments("kube-public")
	add := func(i int, replicas int32, annotations ...string) lab.Service {
		s := w.sleeper(i, annotations...)
		d, err := deployments.Create(w.ctx, lab.Deployment(s.Name, replicas, nil), lab.Create)
		lab.Must(w.t, err)
		_, err = deployments.UpdateStatus(w.ctx, rolledOut(d), lab.Update)
		lab.Must(w.t, err)
		w.PutService(w.t, s.Selecting(s.Name).Object())
		return s
	}
	for i := range single + together + 1 {
		add(i, 0)
	}
	lab.Must(w.t, w.CoreV1().Nodes().Delete(w.ctx, "node2", lab.Delete))
	controller, _ := w.StartController(w.t, w.Config.Host)
	controller.AwaitLog(w.t, "Watching for idle")
	settle(controller.CPU)
	list, err := deployments.List(w.ctx, metav1.ListOptions{})
	lab.Must(w.t, err)
	// The API server ends a watch that falls behind.
	changes, err := watchtools.NewRetryWatcherWithContext(w.ctx, list.ResourceVersion, &cache.ListWatch{WatchFuncWithContext: deployments.Watch})
	lab.Must(w.t, err)
	defer changes.Stop()
	counts := make(chan int32, 1000)
	go func() {
		last := map[string]int32{}
		for c := range changes.ResultChan() {
			d := c.Object.(*appsv1.Deployment)
			if c.Type == watch.Modified && last[d.Name] != *d.Spec.Replicas {
				counts <- *d.Spec.Replicas
			}
			last[d.Name] = *d.Spec.Replicas
		}
	}()
	awaitScaled := func(count int, replicas int32) {
		for count > 0 {
			select {
			case n := <-counts:
				if n == replicas {
					count--
				}
			case <-time.After(lab.Patience):
				w.t.Fatalf("%d workloads were not scaled to %d", count, replicas)
			}
		}
	}
	awaitScaledBy := func(start time.Time, count int) time.Duration {
		awaitScaled(count, 1)
		return time.Since(start)
	}

	one := timed(single, func(i int) time.Duration {
		time.Sleep(100 * time.Millisecond)
		start := time.Now()
		defer w.dial(w.sleeper(i)).Close()
		return awaitScaledBy(start, 1)
	})
	writes := timed(single, func(i int) time.Duration {
		time.Sleep(100 * time.Millisecond)
		start := time.Now()
		_, err := w.CoreV1().Events("default").Create(w.ctx, &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("e", i)}, InvolvedObject: corev1.ObjectReference{Namespace: "default"}}, lab.Create)
		lab.Must(w.t, err)
		_, err = deployments.Patch(w.ctx, w.sleeper(single+together).Name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"replicas":%d}}`, 2+i), metav1.PatchOptions{}, "scale")
		lab.Must(w.t, err)
		return time.Since(start)
	})
	row("connection to scaled workload", show(one), "its two API writes, "+show(writes), times(one, writes))

	start := time.Now()
	var wg sync.WaitGroup
	for i := range together {
		wg.Go(func() { _ = w.dial(w.sleeper(single + i)).Close() })
	}
	row(fmt.Sprint(together, " Services asked for at once, until all are scaled"), show(awaitScaledBy(start, together)), "", "")
	wg.Wait()

	const idleAfter = 10 * time.Second
	s := add(800, 1, annotation.IdleAfter, idleAfter.String())
	w.PutSlices(w.t, s.Selecting(s.Name).With("10.244.1.10"))
	go lab.Echo(w.network.Nodes[0].Endpoints.Listen(w.t, fmt.Sprint(":", lab.PodPort)))
	time.Sleep(3 * time.Second)
	lab.Must(w.t, w.network.Pod().Patient().Try(lab.TCP, lab.At(s.IP+":80")).Is(lab.Answered))
	used := time.Now()
	awaitScaled(1, 0)
	late := time.Since(used) - idleAfter
	row("sleep, after idle-after has passed", show(late), "the report interval, "+show(reportInterval), times(late, reportInterval))

	const firstDeployed = 810
	for i := range single {
		add(firstDeployed+i, 1, annotation.PhaseKey, string(annotation.Requested))
	}
	awaitScaled(single, 0)
	settle(controller.CPU)
	deploy := timed(single, func(i int) time.Duration {
		time.Sleep(100 * time.Millisecond)
		const restart = `{"spec":{"template":{"metadata":{"annotations":{"deployed":"again"}}}}}`
		_, err := deployments.Patch(w.ctx, w.sleeper(firstDeployed+i).Name, types.MergePatchType, []byte(restart), metav1.PatchOptions{})
		lab.Must(w.t, err)
		return awaitScaledBy(time.Now(), 1)
	})
	row("deploy to scaled workload", show(deploy), "a connection, "+show(one), times(deploy, one))
}
