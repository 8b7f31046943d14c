package controller

import (
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// command is wakeproxy as an administrator runs it.
func (c *cluster) command(args ...string) lab.Command {
	return lab.Command{Args: append([]string{lab.Wakeproxy(), "--kubeconfig", c.Admin}, args...), Env: []string{"TZ=UTC"}}
}

// oneLine undoes a table's padding.
func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// run returns all that wakeproxy prints, on one line, and fails unless it ends with a status.
func (c *cluster) run(t *testing.T, status int, args ...string) string {
	t.Helper()
	p := lab.Self().Exec(t, c.command(args...))
	if p.Wait(t) != status {
		t.Fatalf("%v ended with %d, want %d:\n%s%s", args, p.Wait(t), status, p.Output(), p.Log())
	}
	return oneLine(p.Output() + p.Log())
}

func (n *tenant) run(status int, args ...string) string {
	n.t.Helper()
	return n.cluster.run(n.t, status, append(args, "-n", n.namespace)...)
}

// awaitOutput runs a command until it prints some parts, whatever its exit status.
func (n *tenant) awaitOutput(args []string, parts ...string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error { return lab.Has(oneLine(lab.Self().Exec(n.t, n.command(args...)).Output()), parts...) })
}

func (n *tenant) label(labels ...string) {
	n.kubectl("", append([]string{"label", "--overwrite", "namespace", n.namespace}, labels...)...)
}

// asPreview gives the namespace two Services, and the chart's defaults.
func (n *tenant) asPreview(labels ...string) {
	for _, name := range []string{"api", "web"} {
		n.deploy(name)
		n.expose(name)
	}
	n.label(append(labels, "env=preview")...)
}

var fleetTests = map[string]func(*tenant){
	"a label opts a namespace in and out": func(n *tenant) {
		n.deploy("worker")
		n.asPreview()
		n.awaitReplicas("worker", 0)
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.HoldTimeout+"=1m")
		n.kubectl("", "annotate", "service/api", annotation.HoldTimeout+"=2m")
		n.awaitOutput([]string{"status", "namespace/" + n.namespace},
			"State: asleep", "Members: Service api deployment/api Service web deployment/web no Service deployment/worker",
			"hold-timeout: 1m from the Namespace hold-timeout: 2m from Service api idle-after: 10s from the chart's defaults for env=preview",
			"slept it was unused for 10s")
		n.label("env=production")
		n.awaitReplicas("worker", 2)
		n.awaitReplicas("web", 2)
	},
	"a Namespace's never wins over the chart": func(n *tenant) {
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.IdleAfter+"=never")
		n.asPreview()
		n.awaitOutput([]string{"status", n.namespace + "/web"}, "idle-after: never from the Namespace", "Blockers: NeverSleeps", "remedy: remove that annotation")
		n.checkNeverScaled("web")
	},
	"idle and wake take a unit's namespace": func(n *tenant) {
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.IdleAfter+"=2 days")
		lab.Must(n.t, lab.Has(n.run(1, "idle"), "is not a unit"))
		n.asPreview()
		n.awaitStatus("namespace/"+n.namespace+" is awake", "48h")
		lab.Must(n.t, lab.Has(n.run(0, "idle", "--timeout=2m"), "api is asleep", "web is asleep"))
		n.awaitReplicas("api", 0)
		lab.Must(n.t, lab.Has(n.run(0, "wake", "namespace/"+n.namespace), "api is waking", "web is waking"))
		n.awaitReplicas("api", 2)
		n.awaitOutput([]string{"status", "namespace/" + n.namespace}, "woke it was asked to wake", "slept it was asked to sleep")
	},
	"a watch shows a sleep and a wake, and the record says who woke it": func(n *tenant) {
		watch := lab.Self().Start(n.t, n.command("status", "--watch", "-A", "-l", "team=watched"))
		shows := func(state string) {
			lab.Eventually(n.t, func() error { return lab.Has(oneLine(watch.Output()), "namespace/"+n.namespace+" "+state) })
		}
		n.kubectl("", "create", "serviceaccount", "default")
		n.kubectl("", "run", "backup", "--image=lab")
		n.kubectl("", "patch", "pod/backup", "--subresource=status", "-p", `{"status":{"phase":"Running","podIP":"10.244.2.77","podIPs":[{"ip":"10.244.2.77"}]}}`)
		n.asPreview("team=watched")
		shows("asleep")
		n.PutSlices(n.t, lab.Service{Name: "web", Namespace: n.namespace})
		_, err := n.CoreV1().Events(n.namespace).Create(n.t.Context(), &corev1.Event{
			ObjectMeta: metav1.ObjectMeta{Name: "call", Annotations: map[string]string{report.ClientAnnotation: "10.244.2.77", report.PortAnnotation: "80/tcp"}},
			Reason:     report.NeedPods, InvolvedObject: corev1.ObjectReference{Kind: "Service", Namespace: n.namespace, Name: "web"},
		}, lab.Create)
		lab.Must(n.t, err)
		shows("waking")
		n.kubectl("", "delete", "events", "--all")
		n.awaitOutput([]string{"status", n.namespace + "/api"}, "woke a connection is waiting, from 10.244.2.77 ("+n.namespace+"/backup) to port 80/tcp of Service web")
		n.label("team=other")
		shows("gone")
		lab.Must(n.t, lab.Equal("the exit status after a signal", watch.Stop(n.t), 0))
		lab.Must(n.t, lab.Equal("the number of headings", strings.Count(watch.Output(), "STATE"), 1))
	},
	"status -A has a line for each group, and the totals": func(n *tenant) {
		n.deploy("web")
		n.kubectl("", "expose", "deployment/web", "--name=admin", "--port=80", "--labels=tier=front")
		n.expose("web", optsIn...)
		n.deploy("db")
		n.expose("db", annotation.Unidle, "true")
		n.label("team=totals")
		n.awaitOutput([]string{"status", "-A", "-l", "team=totals"}, n.namespace+" admin,web asleep", n.namespace+" db awake", "Asleep: 1 of 2 groups. That frees 2 pods")
		lab.Must(n.t, lab.Has(n.cluster.run(n.t, 0, "status", "-A", "-l", "team=totals,tier=front"), "Asleep: 1 of 1 group."))
		lab.Must(n.t, lab.Has(n.run(1, "status", "db", "missing"), "db awake", n.namespace+"/missing does not exist, or has not opted in"))
	},
	"a schedule alone keeps office hours, with a Service or with none": func(n *tenant) {
		closed := time.Now().UTC().AddDate(0, 0, 3).Format("Mon") + " 03:00-03:05 UTC"
		manifest := lab.Self().Read(n.t, "testdata/office-hours.yaml")
		n.Kubectl(n.t, strings.ReplaceAll(manifest, "WINDOW", closed), "apply", "-f", "-")
		hours, batch := &tenant{n.cluster, n.t, "hours"}, &tenant{n.cluster, n.t, "batch"}
		hours.deploy("web")
		hours.expose("web")
		hours.awaitReplicas("web", 0)
		suspended := func(want string) {
			batch.kubectl("", "wait", "--timeout=2m", "--for=jsonpath={.spec.suspend}="+want, "cronjob/report")
		}
		suspended("true")
		batch.awaitStatus("namespace/batch is asleep")
		batch.kubectl("", "annotate", "namespace", "batch", annotation.Paused+"=true")
		batch.awaitStatus("it is paused")
		lab.Must(n.t, lab.Has(batch.run(1, "wake"), "namespace batch cannot wake: it is paused"))
		batch.kubectl("", "annotate", "namespace", "batch", annotation.Paused+"-")
		batch.awaitStatus("namespace/batch is asleep: \n")
		lab.Must(n.t, lab.Has(batch.run(0, "wake", "--wait"), "namespace/batch is awake"))
		batch.awaitOutput([]string{"status", "namespace/batch"}, "woke", "slept no window was open")
		suspended("true")
		batch.kubectl("", "annotate", "--overwrite", "namespace", "batch", annotation.Awake+"=daily 00:00-24:00 UTC")
		suspended("false")
	},
	"an annotation with no effect gets a Warning, and a line in status and check": func(n *tenant) {
		n.deploy("worker")
		n.kubectl("", "annotate", "deployment/worker", annotation.CPUThreshold+"=1")
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.IdleAfter+"=1h")
		const onWorker, onNamespace = "cpu-threshold on deployment/worker has no effect", "it has no Service that could wake a workload"
		n.AwaitEvent(n.t, n.namespace, "worker", "NoEffect", onWorker)
		n.AwaitEvent(n.t, n.namespace, n.namespace, "NoEffect", onNamespace)
		n.awaitStatus(onWorker, onNamespace)
		lab.Must(n.t, lab.Has(n.run(2, "check"), onWorker, onNamespace))
		n.awaitOutput([]string{"check"}, "namespace "+n.namespace+": the annotation wakeproxy.io/"+onWorker)
		n.expose("worker")
		lab.Eventually(n.t, func() error {
			return lab.Equal("the records", oneLine(n.kubectl("", "get", "sleepgroups", "-o", "name")), "sleepgroup.wakeproxy.io/worker")
		})
	},
	"a namespace that the cluster may depend on gets nothing from the chart": func(n *tenant) {
		n.Kubectl(n.t, "", "create", "namespace", "ingress-nginx")
		n = &tenant{n.cluster, n.t, "ingress-nginx"}
		n.asPreview()
		n.awaitStatus("the chart's defaults for env=preview do not apply")
		n.checkNeverScaled("web")
	},
}

func TestAFleet(t *testing.T) {
	t.Parallel()
	lab.Need(t, "helm")
	c := newCluster(t, bindingDefinition)
	config := lab.Self().Run(t, "helm", "template", filepath.Join(lab.Root(), "deploy", "chart"), "--show-only=templates/controller-config.yaml", "--set=image=x",
		`--set-json=namespaceDefaults=[{"selector":"env=preview","annotations":{"idle-after":"10s","wakeproxy.io/together":true}}]`)
	c.Kubectl(t, config, "apply", "-f", "-")
	c.startController(t)
	var all sync.WaitGroup
	for _, table := range []map[string]func(*tenant){fleetTests, checkTests} {
		for name, test := range table {
			all.Go(func() { t.Run(name, func(t *testing.T) { test(c.tenant(t)) }) })
		}
	}
	all.Wait()
}
