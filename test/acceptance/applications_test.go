package acceptance

import (
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// psql returns the command for a statement, from a workload's pod to a host.
func (s *site) psql(from, host, statement string) string {
	return fmt.Sprintf("kubectl exec -n %s %s -- /usr/lib/postgresql/15/bin/psql -h %s -U postgres -qAtc %q", s.namespace, from, host, statement)
}

// The database has a chart's three Services, and Prometheus scrapes it each second, by its pod and by its Service.
func testPostgreSQL(s *site) {
	s.apply("postgres.yaml")
	s.apply("prometheus.yaml")
	s.awaitPods("db", 1)
	client := s.awaitPods("psql", 1)[0]
	prometheus := "http://" + s.awaitPods("prometheus", 1)[0].Status.PodIP + ":9090/api/v1/query?query="
	awaitTrue := func(query string) {
		s.t.Helper()
		s.eventually(func() error {
			return lab.Has(lab.Client{Host: s.Nodes[0].Host}.Get(prometheus+url.QueryEscape(query)).Body, `"value":`)
		})
	}
	psql := func(statement string) string { return s.psql("deployment/psql", "db", statement) }
	s.eventually(func() error { return s.operator.Try(s.t, psql("select 1")) })
	s.operator.Run(s.t, psql("create table notes as select 'written before the sleep' as text"))
	awaitTrue(`count(pg_up) == 2`)

	s.kubectl("annotate", "service", "db", annotation.IdleAfter+"=10s")
	s.awaitAsleep("db")
	s.AwaitEvent(s.t, s.namespace, "db", "HeadlessSibling", "db-headless")
	awaitTrue(`max_over_time(up{job="service"}[10s]) == 0`)
	lab.Must(s.t, lab.Equal("the calls for pods", s.kubectl("get", "events", "--field-selector=reason=NeedPods", "-o", "name"), ""))

	lab.Must(s.t, lab.Has(s.operator.Run(s.t, psql("select text, host(inet_client_addr()) from notes")), "written before the sleep|"+client.Status.PodIP+"\n"))
	s.AwaitEvent(s.t, s.namespace, "db", "Waking", "statefulset/db to 1")
	s.kubectl("delete", "deployment/prometheus")

	// Only here does the controller run in its image, which has no zone files.
	s.awaitAsleep("db")
	s.kubectl("annotate", "service", "db", annotation.Awake+"=Mon-Sun 00:00-24:00 Europe/Berlin")
	s.AwaitEvent(s.t, s.namespace, "db", "Waking", "its window is open")
	s.awaitPods("db", 1)
	s.kubectl("annotate", "service", "db", annotation.Awake+"-")
	s.awaitAsleep("db")
}

func testPreviewEnvironment(s *site) {
	const front = "http://192.168.10.12:30090/"
	suspended := func() string { return s.kubectl("get", "cronjobs", "-o", "jsonpath={.items[*].spec.suspend}") }
	awaitWhole := func() {
		s.t.Helper()
		for app, count := range map[string]int{"front": 1, "api": 2, "worker": 1, "primary": 1, "replica": 1} {
			s.awaitPods(app, count)
		}
		const clients = "select count(distinct application_name) = 2 as whole from pg_stat_activity where application_name in ('worker', 'walreceiver')"
		s.eventually(func() error {
			return s.operator.Try(s.t, s.psql("primary-0", "127.0.0.1", clients)+" | grep -x t")
		})
		lab.Must(s.t, lab.Equal("which CronJobs are suspended", suspended(), "false true"))
	}
	awaitNoPods := func() {
		s.t.Helper()
		s.awaitAsleep("front")
		s.eventually(func() error {
			return lab.Equal("the pods", s.kubectl("get", "pods", "--field-selector=status.phase!=Succeeded", "-o", "name"), "")
		})
		lab.Must(s.t, lab.Equal("which CronJobs are suspended", suspended(), "true true"))
	}
	s.apply("preview.yaml")
	awaitWhole()

	s.kubectl("annotate", "namespace", s.namespace, annotation.IdleAfter+"=10s", annotation.Together+"=true", annotation.CronJobs+"=suspend")
	awaitNoPods()
	status := s.wakeproxy("status -o wide")
	lab.Must(s.t, lab.Has(status, "namespace/preview", "asleep", "10m", "16Mi", "cronjob/report", "statefulset/replica"))
	lab.Must(s.t, lab.Equal("the lines of "+status, strings.Count(status, "\n"), 2))

	// This keeps it up for as long as it takes to look at it.
	s.kubectl("annotate", "--overwrite", "namespace", s.namespace, annotation.IdleAfter+"=1h")
	began := time.Now()
	lab.Must(s.t, lab.Equal("the answer", s.outside().Get(front).Body, "the whole answer\n"))
	s.t.Logf("the first request took %v", time.Since(began).Round(100*time.Millisecond))
	awaitWhole()

	// The worker's connection is now one that was held.
	s.kubectl("annotate", "--overwrite", "namespace", s.namespace, annotation.IdleAfter+"=10s")
	awaitNoPods()

	// It asks the API until that answers.
	s.kubectl("create", "job", "manual", "--from=cronjob/report")
	s.eventually(func() error {
		return lab.Equal("the Job's successes", s.kubectl("get", "job/manual", "-o", "jsonpath={.status.succeeded}"), "1")
	})
	awaitNoPods()

	s.kubectl("annotate", "namespace", s.namespace, annotation.IdleAfter+"-", annotation.Together+"-", annotation.CronJobs+"-")
	awaitWhole()
	s.eventually(func() error {
		written := s.kubectl("get", "services,endpointslices", "-o", "yaml")
		return lab.Equal("whether anything of ours is left in "+written, strings.Contains(written, "wakeproxy"), false)
	})
	s.kubectl("delete", "cronjobs,deployments,statefulsets", "--all")
}
