package lifecycle

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// shareHeadless puts some workloads behind the headless Service peers.
func (b *bench) shareHeadless(workloads ...string) {
	for _, name := range workloads {
		b.editWorkload(name, func(w *workload.Workload) { w.PodLabels = map[string]string{"app": name, "chart": "redis"} })
	}
	b.addHeadless("peers", "")
	b.editService("peers", func(s *corev1.ServiceSpec) { s.Selector = map[string]string{"chart": "redis"} })
}

func (b *bench) dials(name, host string) {
	b.editWorkload(name, func(w *workload.Workload) { w.Hosts = []string{host} })
}

// nodesAreTold checks the ports and the number of pods in the list that a Service names.
func (b *bench) nodesAreTold(service, want string) {
	b.t.Helper()
	got := ""
	if slice := b.placeholders[annotation.Parse(b.services[service].Annotations).PodList+"-ipv4"]; slice != nil {
		for _, p := range slice.Ports {
			got += *p.Name + " "
		}
		got += fmt.Sprint(len(slice.Endpoints), " pods")
	}
	if got != want {
		b.t.Errorf("the nodes are told %q of %s, want %q", got, service, want)
	}
}

func TestHeadlessServicesOutsideAUnit(t *testing.T) {
	withDatabase := func(b *bench) {
		b.scale("db", 1)
		b.ready["db"] = true
		b.addHeadless("db-pods", "db")
		b.dials("web", "db-0.db-pods.shop.svc")
	}
	withAdminPort := func(b *bench, name string, number int32) {
		b.used["web"] = true
		b.editService("web", func(s *corev1.ServiceSpec) {
			s.Ports = []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(8080)}}
		})
		b.addHeadless("direct", "web")
		b.editService("direct", func(s *corev1.ServiceSpec) {
			s.Ports = []corev1.ServicePort{{Name: name, Port: number, TargetPort: intstr.FromInt32(number)}}
		})
		b.otherSlices = append(b.otherSlices, group.OfSlice(&discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "direct", corev1.IsHeadlessService: ""}},
			Ports:      []discoveryv1.EndpointPort{{Name: &name, Port: &number}},
		}))
		b.after(0)
	}
	runOnBench(t, map[string]func(*bench){
		"the workloads behind one sleep and wake together, and their own traffic is not use": func(b *bench) {
			b.addApp("replica", 2)
			b.shareHeadless("web", "replica")
			b.used["replica"] = true
			b.after(time.Hour).has("replica=2 web=3").nodesAreTold("web", "2 pods")
			b.nodesAreTold("replica", "2 pods")
			clear(b.used)
			b.after(time.Hour).podsFollow().has("replica=0 web=0").nodesAreTold("web", "")
			b.call("replica").has("replica=2 web=3")
		},
		"two that slept apart become one, and lose no count": func(b *bench) {
			b.addApp("replica", 2)
			b.asleep()
			b.shareHeadless("web", "replica")
			b.restart()
			b.after(time.Hour).has("replica=0 web=0").hasRecords("replica")
			b.call("web").has("replica=2 web=3")
		},
		"one that is only for metrics ties nothing": func(b *bench) {
			b.addApp("replica", 2)
			b.shareHeadless("web", "replica")
			b.setPorts("peers", "metrics")
			b.used["replica"] = true
			b.after(time.Hour).has("replica=2 web=0")
		},
		"a workload that has no other Service sleeps and wakes with its clients": func(b *bench) {
			b.underDefaults()
			withDatabase(b)
			b.asleep()
			if last := b.events[len(b.events)-1]; last.Reason != HeadlessSibling {
				b.t.Errorf("the last Event is %v", last.Message)
			}
			b.has("db=0 web=0").restart()
			b.call("web").has("db=1 web=3")
		},
		"but not if nobody has opted it in": func(b *bench) {
			withDatabase(b)
			b.after(time.Hour).has("db=1 web=0")
		},
		"nor if it has no known client": func(b *bench) {
			b.underDefaults()
			withDatabase(b)
			b.dials("web", "db-0.db-pods.other.svc")
			b.after(time.Hour).has("db=1 web=0")
		},
		"a client that stays up keeps the group up": func(b *bench) {
			b.addHeadless("direct", "web")
			b.scale("worker", 1)
			b.dials("worker", "direct")
			b.after(time.Hour).did("SleepRefused", "awake: deployment/worker stays up, and could not wake it through the headless Service direct")
			b.scale("worker", 0)
			b.after(0).podsFollow().has("web=0 worker=0").scale("worker", 1)
			b.after(0).has("web=3 worker=1")
		},
		"a CronJob that is its client has it woken in time": func(b *bench) {
			b.addHeadless("direct", "web")
			b.schedule("0 3 * * *")
			b.dials("cron", "web-0.direct")
			b.asleep()
			b.runTo(1, 1, 2, 58).has("cron=1 web=0").after(time.Minute).has("cron=1 web=3")
		},
		"the nodes are told of a port that only a headless Service lists": func(b *bench) {
			withAdminPort(b, "admin", 9000)
			b.nodesAreTold("web", "tcp-9000 1 pods")
			b.annotate("web", "idle-after=", "hold=")
			b.after(time.Minute).nothingIsWritten()
		},
		"but not of one that they watch anyway": func(b *bench) {
			withAdminPort(b, "http", 8080)
			b.nodesAreTold("web", "")
		},
		"nor of one for metrics": func(b *bench) {
			withAdminPort(b, "metrics", 9000)
			b.nodesAreTold("web", "")
		},
	})
}
