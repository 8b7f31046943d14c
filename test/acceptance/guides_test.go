package acceptance

import (
	"strings"
	"testing"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

const shopIsOpen = "The shop is open."

// The reader types the first guide, and before its uninstall all the others.
func TestTheGuides(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.operator.Env = append(s.operator.Env, "INGRESS="+strings.TrimSuffix(ingressURL, "/"))
	s.ProvideStorage(t)
	s.InstallKubeProxy(t, "")
	s.AwaitRollout(t, "kube-system", "deployment/coredns")

	lab.Must(t, lab.Has(s.follow(gettingStarted, "Check the cluster"), "Mode that fits:  beside"))
	s.follow(gettingStarted, "Install")
	s.eventually(func() error { return s.operator.Try(t, "wakeproxy check") })
	lab.Must(t, lab.Has(s.follow(gettingStarted, "Deploy an application"), shopIsOpen))
	// This guide restarts the controllers, and so goes alone.
	testPreviewsGuide(s)
	s.atOnce(map[string]func(*site){
		"first": testFirstGuide, "hours": testOfficeHoursGuide, "database": testDatabaseGuide, "ingress": testIngressGuide, "deploys": testGitOpsGuide,
	})

	shop := s.in("shop")
	shop.awaitAsleep("web")
	s.follow(gettingStarted, "Uninstall")
	shop.awaitPods("worker", 1)
	lab.Must(t, lab.Has(s.visit("web.shop"), shopIsOpen))
	s.follow(gettingStarted, "Remove the example")
}

// visit asks from the first guide's pod.
func (s *site) visit(host string) string {
	s.t.Helper()
	return s.operator.Run(s.t, "kubectl exec visitor -- curl -sS "+host)
}

func testFirstGuide(s *site) {
	lab.Must(s.t, lab.Has(s.follow(gettingStarted, "Let it sleep"), "This group would sleep, and free 3 pods", "namespace/shop   asleep"))
	lab.Must(s.t, lab.Has(s.follow(gettingStarted, "Wake it"), shopIsOpen, "a connection is waiting"))
}

func testPreviewsGuide(s *site) {
	lab.Must(s.t, lab.Has(s.follow(guides, "Preview environments"), "namespace/preview-42", "Asleep: 1 of 1 group. That frees 3 pods"))
	s.in("preview-42").awaitPods("web", 0)
	lab.Must(s.t, lab.Has(s.visit("web.preview-42"), shopIsOpen))
	s.kubectl("delete", "namespace", "preview-42", "--wait=false")
}

func testOfficeHoursGuide(s *site) {
	s.follow(guides, "Office hours")
	s.eventually(func() error {
		return lab.Has(s.in("staging").wakeproxy("status namespace/staging"), "awake: Mon-Fri 08:00-19:00 Europe/Berlin", "it is kept awake until")
	})
	s.kubectl("delete", "namespace", "staging", "--wait=false")
}

func testDatabaseGuide(s *site) {
	lab.Must(s.t, lab.Has(s.follow(guides, "A database"), "pod/db-0 condition met", "still here"))
	s.AwaitEvent(s.t, "data", "db", "Waking", "statefulset/db to 1")
	s.kubectl("delete", "namespace", "data", "--wait=false")
}

func testIngressGuide(s *site) {
	ingress := s.inNew("ingress")
	ingress.apply("traefik.yaml")
	ingress.awaitPods("traefik", 1)
	lab.Must(s.t, lab.Has(s.follow(guides, "An ingress with uptime checks"), "200 OK", "Wakeproxy-State: asleep", "Welcome to the blog."))
	s.kubectl("delete", "namespace", "blog", "--wait=false")
}

func testGitOpsGuide(s *site) {
	blocks := nodes.Commands(s.t, guides, "GitOps")
	app := s.in("gitops")
	lab.Must(s.t, lab.Has(s.operator.Run(s.t, blocks[0]), "namespace/gitops   asleep"))
	app.awaitPods("api", 0)
	s.operator.Run(s.t, blocks[1])
	lab.Must(s.t, lab.Equal("the new pod's variable", app.awaitPods("api", 1)[0].Spec.Containers[0].Env[0].Name, "RELEASE"))
	s.kubectl("delete", "namespace", "gitops", "--wait=false")
}
