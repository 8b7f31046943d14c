package acceptance

import (
	"fmt"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// testCommonShapes runs applications that are laid out as popular ones are, with no annotation of ours but on their
// Namespaces. Its own namespace has their clients.
func testCommonShapes(s *site) {
	for _, image := range []string{"pause", "postgres"} {
		d := lab.Deployment(image, 1, nil)
		d.Spec.Template.Spec.Containers[0].Image, d.Spec.Template.Spec.Containers[0].Command = image+":lab", []string{"sleep", "infinity"}
		d.Spec.Template.Spec.TerminationGracePeriodSeconds = new(int64(1))
		s.create(d)
	}
	s.awaitPods("pause", 1)
	s.awaitPods("postgres", 1)
	asUnit := []string{annotation.IdleAfter + "=10s", annotation.Together + "=true"}
	shape := func(test func(shape), annotations ...string) func(*site) {
		return func(app *site) {
			test(shape{app, s, annotations})
			app.kubectl("delete", "namespace", app.namespace, "--wait=false")
		}
	}
	s.together(map[string]func(*site){
		"postgresql":    shape(testPostgreSQLShape, asUnit...),
		"redis":         shape(testRedisShape, asUnit...),
		"redis-no-unit": shape(testRedisShape, asUnit[0]),
		"wordpress":     shape(testWordPressShape, asUnit...),
		"microservices": shape(testMicroservicesShape, asUnit...),
	})
	s.kubectl("delete", "deployments", "--all")
}

type shape struct {
	*site
	clients *site
	// annotations are for its Namespace.
	annotations []string
}

// install gives each claim a folder on a node, and waits for a pod of each app.
func (s shape) install(file string, claims []string, apps ...string) {
	for i, claim := range claims {
		s.Kubectl(s.t, fmt.Sprintf(`
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s-%[2]s}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  claimRef: {namespace: %[1]s, name: %[2]s}
  hostPath: {path: /var/lib/%[1]s-%[2]s, type: DirectoryOrCreate}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node%[3]d]}]}]}}`,
			s.namespace, claim, 1+i%2), "apply", "-f", "-")
	}
	s.apply("shapes/" + file)
	for _, app := range apps {
		s.awaitPods(app, 1)
	}
}

// sleep annotates the Namespace, and waits until some apps have no pod.
func (s shape) sleep(service string, apps ...string) {
	s.t.Helper()
	s.kubectl(append([]string{"annotate", "--overwrite", "namespace", s.namespace}, s.annotations...)...)
	s.awaitAsleep(service)
	for _, app := range apps {
		s.awaitPods(app, 0)
	}
}

// from returns a command that runs in a pod of another namespace. HOST stands for one of the application's Services.
func (s shape) from(service, command string) string {
	return fmt.Sprintf("kubectl exec -n %s deployment/pause -- env HOST=%s.%s sh -c '%s'", s.clients.namespace, service, s.namespace, command)
}

// prepare repeats a command until it works, as a new Service takes a moment to be served.
func (s shape) prepare(command string) {
	s.t.Helper()
	s.eventually(func() error { return s.operator.Try(s.t, command) })
}

// answers runs a command once.
func (s shape) answers(command, want string) {
	s.t.Helper()
	lab.Must(s.t, lab.Has(s.operator.Run(s.t, command), want))
}

func testPostgreSQLShape(s shape) {
	psql := func(statement string) string {
		return s.clients.psql("deployment/postgres", "db."+s.namespace, statement)
	}
	s.install("postgresql.yaml", []string{"data-db-0"}, "db")
	s.prepare(psql("create table notes as select 'written before the sleep' as text"))
	s.sleep("db")
	s.answers(psql("select text from notes"), "written before the sleep")

	s.sleep("db")
	due := time.Now().UTC().Add(time.Minute + 40*time.Second)
	s.kubectl("patch", "cronjob/backup", "-p", fmt.Sprintf(`{"spec":{"schedule":"%d %d * * *"}}`, due.Minute(), due.Hour()))
	s.AwaitEvent(s.t, s.namespace, "db", "Waking", "cronjob/backup is about to run")
	time.Sleep(time.Until(due.Truncate(time.Minute)))
	s.prepare("kubectl logs -n " + s.namespace + " -l app=backup --tail=-1 | grep 'written before the sleep'")
}

func testRedisShape(s shape) {
	s.install("redis.yaml", []string{"data-master-0", "data-replica-0"}, "master", "replica")
	s.prepare(s.from("master", "redis-cli -e -h $HOST set note before"))
	s.prepare(s.from("replica", "redis-cli -h $HOST get note | grep before"))
	s.sleep("master", "replica")

	// Only the replica is called. It must find its master again, which is kept up for as long as that takes.
	s.kubectl("annotate", "--overwrite", "namespace", s.namespace, annotation.IdleAfter+"=1h")
	s.answers(s.from("replica", "redis-cli -h $HOST get note"), "before")
	s.awaitPods("master", 1)
	s.answers(s.from("master", "redis-cli -h $HOST append note -and-after"), "16")
	s.prepare(s.from("replica", "redis-cli -h $HOST get note | grep before-and-after"))
}

func testWordPressShape(s shape) {
	s.install("wordpress.yaml", []string{"uploads", "data-db-0"}, "blog", "db")
	s.prepare(s.from("blog", "echo a picture | curl -sSf -T - $HOST/uploads/cat"))
	s.sleep("blog", "db")
	s.answers(s.from("blog", "curl -sSf $HOST/uploads/cat $HOST/starts"), "a picture\n2\n")
}

func testMicroservicesShape(s shape) {
	s.install("microservices.yaml", nil, "front", "catalog", "load", "carts")
	s.prepare(s.from("carts", "redis-cli -e -h $HOST set cart sunglasses"))
	s.sleep("front", "catalog", "load")
	s.eventually(func() error {
		return lab.Has(s.wakeproxy("status"), "deployment/carts may have data in the emptyDir redis-data, at /data, so it keeps running")
	})
	s.answers(s.from("front", "curl -sSf $HOST"), "Welcome to nginx")
	s.answers(s.from("carts", "redis-cli -h $HOST get cart"), "sunglasses")
}
