package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func (n *tenant) kubectl(args ...string) string {
	n.t.Helper()
	return n.Kubectl(n.t, "", append(args, "-n", n.namespace)...)
}

// podOnNode1 makes a Deployment of one, and returns its pod.
func (n *tenant) podOnNode1(name string) corev1.Pod {
	n.deploy(lab.Deployment(name, 1, map[string]string{lab.OnNode: "node1"}))
	n.awaitPods(name, 1)
	return n.pods(name)[0]
}

func (n *tenant) checkNoWarning() {
	n.t.Helper()
	lab.Must(n.t, lab.Equal("the Warnings", n.kubectl("get", "events", "--field-selector=type=Warning,involvedObject.kind=Service", "-o", "name"), ""))
}

// judgingTests are what must stay up though it looks idle, and what must sleep or wake though it does not.
var judgingTests = map[string]func(*tenant){
	"a rollout keeps it up until its deadline, and then for idle-after": func(n *tenant) {
		const deadline = 16 * time.Second
		d := lab.Deployment("web", 1, map[string]string{lab.NeverStarts: "yes"})
		d.Spec.ProgressDeadlineSeconds = new(int32(deadline.Seconds()))
		before := time.Now()
		n.deploy(d)
		n.service("web", "web", sleepsAlone...)
		n.awaitIdled("web")
		// The Deployment has its times in whole seconds.
		lab.Must(n.t, lab.NoSooner("the sleep", before, deadline+idleAfter-time.Second))
	},
	"a failed rollout keeps up the old pods, which no wake would bring back": func(n *tenant) {
		n.app("web", 1, sleepsLater...)
		n.kubectl("patch", "deployment/web", "-p", `{"spec":{"progressDeadlineSeconds":2,"template":{"metadata":{"annotations":{"`+lab.NeverStarts+`":"yes"}}}}}`)
		n.setIdleAfter("web", idleAfter)
		n.AwaitEvent(n.t, n.namespace, "web", "SleepRefused", "the rollout of deployment/web has failed")
		n.staysUp("web")
		n.run("idle", "web")
		n.awaitAsleep("web", "web")
		lab.Must(n.t, n.needPods(n.namespace, "web"))
		// Only once the pod is there may the wake time out, or the Event would give another cause.
		n.awaitStatus("waking", "has not started")
		n.annotate("web", annotation.HoldTimeout+"=5s")
		n.AwaitEvent(n.t, n.namespace, "web", "WakeTimedOut", "has not started")
		n.awaitPods("web", 0)
	},
	"a worker with the same labels and no such port stays up": func(n *tenant) {
		web, jobs := lab.Deployment("web", 1, nil), lab.Deployment("jobs", 2, nil)
		web.Spec.Template.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "echo", ContainerPort: lab.PodPort}}
		web.Spec.Template.Labels = map[string]string{"app": "web", "site": "blog"}
		jobs.Spec.Template.Labels = map[string]string{"app": "jobs", "site": "blog"}
		n.deploy(web)
		n.deploy(jobs)
		s := n.newService("web", "web", sleepsAlone...)
		s.Spec.Selector = map[string]string{"site": "blog"}
		s.Spec.Ports = s.Spec.Ports[:1]
		s.Spec.Ports[0].TargetPort = intstr.FromString("echo")
		n.PutService(n.t, s)
		n.awaitAsleep("web", "web")
		lab.Must(n.t, lab.Equal("the replicas of jobs", n.replicas("jobs"), 2))
		n.connect(s.Spec.ClusterIP + ":80")
	},
	"traffic through a mesh's tunnel keeps it awake": func(n *tenant) {
		tunnel := n.podOnNode1("web").Status.PodIP + ":15008"
		for _, at := range lab.Twins(tunnel) {
			go lab.Echo(n.Nodes[0].Endpoints.Listen(n.t, at.String()))
		}
		traffic := lab.NewTraffic(n.t).Connections(lab.Client{Host: n.Nodes[1].Pod}.Patient(), tunnel, seldom)
		n.service("web", "web", annotation.IdleAfter, longIdleAfter.String())
		n.staysUpPast("web", longIdleAfter)
		traffic.Finish(n.t)
		n.setIdleAfter("web", idleAfter)
		n.awaitAsleep("web", "web")
	},
	"a pod on Windows keeps it awake": func(n *tenant) {
		windows := lab.NodeObject(3)
		windows.Labels[corev1.LabelOSStable] = "windows"
		n.PutNode(n.t, windows)
		slice := lab.Service{Name: "web", Namespace: n.namespace, Only: corev1.IPv4Protocol}.Selecting("web").With("10.244.3.10").Slices()[0]
		_, err := n.DiscoveryV1().EndpointSlices(n.namespace).Create(n.ctx, slice, lab.Create)
		lab.Must(n.t, err)
		n.app("web", 1, sleepsAlone...)
		n.staysUp("web")
		n.awaitStatus("it has a pod on node node3, where no agent sees its use")
		n.kubectl("delete", "endpointslice", slice.Name)
		n.awaitAsleep("web", "web")
	},
	"a connection that has gone silent is discounted on request": func(n *tenant) {
		// It is never accepted, so that Go sends no keep-alives from that end either.
		n.Nodes[0].Endpoints.Listen(n.t, n.podOnNode1("web").Status.PodIP+":7000")
		const silence = 2 * idleAfter
		s := n.newService("web", "web", append(sleepsLater, annotation.IgnoreSilent, silence.String())...)
		s.Spec.Ports[0].TargetPort = intstr.FromInt32(7000)
		n.PutService(n.t, s)
		n.agents[0].AwaitRules(n.t, n.pods("web")[0].Status.PodIP+" . 7000")
		before := time.Now()
		conn := dial(n.t, n.Pod(), lab.TCP, lab.At(s.Spec.ClusterIP+":80"))
		lab.Must(n.t, conn.(*net.TCPConn).SetKeepAlive(false))
		n.awaitUse()
		n.setIdleAfter("web", idleAfter)
		n.awaitIdled("web")
		// The idle time begins with the last scan before the silence is over, which a stall can put up to idleAfter earlier.
		lab.Must(n.t, lab.NoSooner("the sleep", before, silence))
		n.awaitAsleep("web", "web")
	},
	"a paused Service refuses, on both back ends, and wakes afterwards": func(n *tenant) {
		address := n.app("web", 2, unidle, "true")
		n.run("idle", "web")
		n.awaitAsleep("web", "web")
		n.annotate("web", annotation.Paused+"=true")
		lab.Eventually(n.t, func() error { return lab.Equal("the placeholders", n.placeholders(), "") })
		for _, node := range n.Nodes[:2] {
			awaitOutcome(n.t, lab.Client{Host: node.Pod}, address, lab.Refused)
		}
		lab.Must(n.t, n.needPods(n.namespace, "web"))
		fails(n.t, lab.Self(), lab.Command{Args: n.command("wake", "web")}, "is paused")
		n.run("wake", "--all")
		lab.Must(n.t, lab.Has(lab.Self().Run(n.t, wakeproxy("explain", n.namespace+"/web", "--node=node1", "--kubeconfig", n.Admin)...), "the Service is paused"))
		n.awaitStatus("asleep", "is paused")
		lab.Throughout(n.t, 2*time.Second, func() error { return lab.Equal("replicas", n.replicas("web"), 0) })
		n.annotate("web", annotation.Paused+"-")
		n.awaitWebHeld()
		n.connect(address)
		n.awaitPods("web", 2)
	},
	"several are put to sleep at once, and kept awake for a time": func(n *tenant) {
		for _, name := range []string{"a", "b", "c"} {
			n.app(name, 1, sleepsAlone...)
		}
		n.service("unfit", "none", unidle, "true")
		p := lab.Self().Exec(n.t, lab.Command{Args: n.command("idle", "--all", "--timeout=2m")})
		lab.Must(n.t, lab.Equal("the exit code", p.Wait(n.t), 1))
		lab.Must(n.t, lab.Has(p.Output()+p.Log(), "/a is asleep", "/b is asleep", "/c is asleep", "/unfit cannot sleep"))
		lab.Must(n.t, lab.Has(n.run("wake", "a", "b", "--for=1h", "--wait"), "/a is awake", "/b is awake"))
		n.staysUp("a")
		n.awaitStatus("it is kept awake until")
		lab.Must(n.t, lab.Equal("the replicas of b and c", fmt.Sprint(n.replicas("b"), n.replicas("c")), "1 0"))
		lab.Must(n.t, lab.Has(n.run("idle", "a", "b", "--timeout=2m"), "/a is asleep", "/b is asleep"))
	},
	"an install and a deploy each get one idle period, and no Warning": func(n *tenant) {
		n.service("web", "web", sleepsAlone...)
		lab.Eventually(n.t, func() error { return lab.Equal("hold-chosen", n.annotations("web")[annotation.HoldChosen], "packet") })
		n.deploy(lab.Deployment("web", 2, nil))
		n.awaitAsleep("web", "web")
		n.setIdleAfter("web", time.Hour) // until it has been seen awake
		before := time.Now()
		n.scaleWeb(2)
		n.awaitAwake("web")
		n.setIdleAfter("web", idleAfter)
		n.awaitAsleep("web", "web")
		lab.Must(n.t, lab.NoSooner("the sleep", before, idleAfter))
		n.checkNoWarning()
	},
	"one that others scale to zero has a placeholder, and returns with its count": func(n *tenant) {
		address := n.app("web", 3, unidle, "true")
		lab.Eventually(n.t, func() error { return lab.Equal("hold-chosen", n.annotations("web")[annotation.HoldChosen], "packet") })
		n.scaleWeb(0)
		lab.Eventually(n.t, func() error {
			return lab.Has(n.kubectl("get", "endpointslices", "-o", "jsonpath={.items[?(@.metadata.name=='web-wakeproxy-ipv4')].endpoints[0].nodeName}"), "node")
		})
		n.awaitWebHeld()
		n.connect(address)
		n.awaitPods("web", 3)
		lab.Eventually(n.t, func() error {
			return lab.Equal("what is left", n.placeholders()+n.annotations("web")[annotation.UnidleTargets], "")
		})
	},
	"a client of another namespace that has no Service is named": func(n *tenant) {
		other := n.tenant(n.t)
		pod := other.podOnNode1("job")
		n.deploy(lab.Deployment("web", 1, map[string]string{lab.OnNode: "node2"}))
		n.awaitPods("web", 1)
		address := n.service("web", "web", annotation.IdleAfter, "1h")
		n.run("idle", "web")
		n.awaitWebHeld()
		client := lab.Client{Host: n.Nodes[0].Endpoints, From: netip.MustParseAddr(pod.Status.PodIP)}
		lab.Must(n.t, client.Patient().Try(lab.TCP, lab.At(address)).Is(lab.Answered))
		lab.Eventually(n.t, func() error {
			return lab.Has(n.run("status", "web"), fmt.Sprintf("from %s (%s/%s) to port 80/tcp", pod.Status.PodIP, other.namespace, pod.Name))
		})
	},
	"the client that woke it is named": func(n *tenant) {
		pod := n.podOnNode1("client")
		n.service("client", "client")
		// The lab's pods of one node share a network namespace, which takes no packet from one of its own addresses.
		n.deploy(lab.Deployment("web", 1, map[string]string{lab.OnNode: "node2"}))
		n.awaitPods("web", 1)
		address := n.service("web", "web", unidle, "true")
		n.run("idle", "web")
		n.awaitWebHeld()
		client := lab.Client{Host: n.Nodes[0].Endpoints, From: netip.MustParseAddr(pod.Status.PodIP)}
		n.agents[0].AwaitRules(n.t, pod.Status.PodIP+" . 9000")
		lab.Must(n.t, client.Patient().Try(lab.TCP, lab.At(address)).Is(lab.Answered))
		name := n.namespace + "/" + pod.Name
		n.AwaitEvent(n.t, n.namespace, "web", "NeedPods", fmt.Sprintf("from %s (pod %s)", pod.Status.PodIP, name))
		n.awaitStatus(fmt.Sprintf("%s (%s)", pod.Status.PodIP, name))
		lab.Must(n.t, lab.Has(n.run("status", "web"), fmt.Sprintf("a connection is waiting, from %s (%s) to port 80/tcp of Service web", pod.Status.PodIP, name)))
		lab.Must(n.t, lab.Has(strings.Join(strings.Fields(n.run("status", "-o", "json")), ""), `"lastClient":{"address":"`+pod.Status.PodIP+`","pod":"`+name+`"}`))
	},
}
