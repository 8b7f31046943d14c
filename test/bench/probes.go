package main

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// probes measures what it costs to look at a pod's requests. The two settings take turns, so that they share the noise.
func probes(t *lab.Script) {
	const rounds, roundTime, port = 3, 20 * time.Second, 8090
	c, n := lab.NewCluster(t), lab.NewNetwork(t)
	c.Deploy(t)
	answer := make([]byte, 1024)
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(answer) })}
	listener := n.Nodes[0].Endpoints.Listen(t, fmt.Sprint(":", port))
	t.Cleanup(func() { _ = server.Close() })
	go func() { _ = server.Serve(listener) }()
	agent := lab.NFTables.Start(t, n.Nodes[0].Host, c)
	web := lab.Service{
		Name: "web", IP: "10.96.0.10", Only: corev1.IPv4Protocol,
		Ports: []corev1.ServicePort{{Name: "http", Port: 80, Protocol: corev1.ProtocolTCP, TargetPort: intstr.FromInt32(port)}},
	}.With(fmt.Sprint("10.244.1.10 port=", port)).Annotated(annotation.IdleAfter, "10m")

	header("Looking at requests", "load", "probe-paths", "requests a second", "median request", "the agent's share of a core")
	for _, load := range []struct {
		name, path string
		pause      time.Duration
	}{{"as fast as one connection can", "/", 0}, {"50 requests a second", "/", 20 * time.Millisecond}, {"a probe each second", "/healthz", time.Second}} {
		took := map[string][]time.Duration{}
		cpu := map[string]time.Duration{}
		for range rounds {
			for setting, service := range map[string]lab.Service{"off": web, "on": web.Annotated(annotation.ProbePaths, "/healthz")} {
				progress(t, "%s, %s", load.name, setting)
				c.Put(t, service)
				time.Sleep(2 * time.Second)
				before := agent.CPU()
				took[setting] = append(took[setting], request(t, n.Pod(), load.path, load.pause, roundTime)...)
				cpu[setting] += agent.CPU() - before
			}
		}
		for _, setting := range []string{"off", "on"} {
			seconds := (rounds * roundTime).Seconds()
			row(load.name, setting, fmt.Sprintf("%.0f", float64(len(took[setting]))/seconds), show(median(took[setting])), fmt.Sprintf("%.2f%%", 100*cpu[setting].Seconds()/seconds))
		}
	}
}

// request asks the Service for a path again and again over one connection, and returns how long each answer took.
func request(t lab.T, c lab.Client, path string, pause, duration time.Duration) (took []time.Duration) {
	conn, err := c.Patient().Dial(lab.TCP, lab.At("10.96.0.10:80"))
	lab.Must(t, err)
	defer conn.Close()
	answers := bufio.NewReader(conn)
	for end := time.Now().Add(duration); time.Now().Before(end); time.Sleep(pause) {
		began := time.Now()
		_, err := fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: web\r\n\r\n", path)
		lab.Must(t, err)
		answer, err := http.ReadResponse(answers, nil)
		lab.Must(t, err)
		_, err = io.Copy(io.Discard, answer.Body)
		lab.Must(t, err)
		lab.Must(t, answer.Body.Close())
		took = append(took, time.Since(began))
	}
	return took
}
