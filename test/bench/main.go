// Command bench measures wakeproxy beside kube-proxy: each as a whole process, on the same API server
// and objects, by packets from outside. It prints progress to standard error and Markdown tables to
// standard output.
package main

import (
	"flag"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

var (
	only             = flag.String("only", "compare,shapes,lists,balancing,large,ignored,churn,wake,cold,fleets,units,commands,repair,flows,walks,probes", "the parts to run")
	named            = flag.String("shape", "", "of the other shapes, the clusters that balance, the large Services, the fleets, the units and the commands, run only those whose name has this text")
	backend          = flag.String("backend", "", "run the large Services and the ignored pods only with the back end of this name")
	chart            = flag.String("chart", "", "write the comparison to this SVG file")
	controllerBinary = flag.String("controller", "", "measure the controller of this binary in the fleets and the units, such as an earlier release")
	profile          = flag.String("profile", "", "write a CPU profile of the agent under churn to this file")
)

func main() {
	nodes.BootIfAsked()
	flag.Parse()
	parts := strings.Split(*only, ",")
	var preparations []lab.Preparation
	if slices.Contains(parts, "cold") {
		preparations = append(preparations, nodes.Prepare)
	}
	lab.Run(func(t *lab.Script) {
		lab.Need(t, "kube-proxy")
		fmt.Printf("%d cores, Linux %s, %s, kube-proxy of %s, %s\n", runtime.NumCPU(), strings.TrimSpace(lab.Self().Run(t, "uname", "-r")), runtime.Version(),
			strings.TrimSpace(lab.Self().Run(t, "kube-proxy", "--version")), strings.TrimSpace(lab.Self().Run(t, "iptables-nft", "--version")))
		for _, part := range []struct {
			name string
			run  func(*lab.Script)
		}{{"compare", compare}, {"shapes", shapes}, {"lists", lists}, {"balancing", balancing}, {"large", large}, {"ignored", ignored}, {"churn", churn}, {"wake", wake}, {"cold", cold}, {"fleets", fleets}, {"units", units}, {"commands", commands}, {"repair", repair}, {"flows", flows}, {"walks", walks}, {"probes", probes}} {
			if slices.Contains(parts, part.name) {
				t.Scope(part.run)
			}
		}
	}, preparations...)
}

func progress(t lab.T, format string, args ...any) {
	t.Logf("%s %s", time.Now().Format(time.TimeOnly), fmt.Sprintf(format, args...))
}

func header(title string, columns ...string) {
	fmt.Printf("\n### %s\n\n", title)
	row(columns...)
	fmt.Println(strings.Repeat("|---", len(columns)) + "|")
}

func row(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }

func show(d time.Duration) string {
	switch {
	case d.Abs() >= time.Second:
		return fmt.Sprintf("%.3g s", d.Seconds())
	case d.Abs() >= time.Millisecond:
		return fmt.Sprintf("%.3g ms", d.Seconds()*1e3)
	}
	return fmt.Sprintf("%.3g µs", d.Seconds()*1e6)
}

func mebibytes(n int) string { return fmt.Sprintf("%d MiB", n>>20) }

func times[N int | time.Duration](a, b N) string { return fmt.Sprintf("%.1f×", float64(a)/float64(b)) }

func percentile(samples []time.Duration, p int) time.Duration {
	slices.Sort(samples)
	return samples[min(len(samples)-1, len(samples)*p/100)]
}

func median(samples []time.Duration) time.Duration { return percentile(samples, 50) }

// timed returns the median of what several calls report.
func timed(count int, sample func(i int) time.Duration) time.Duration {
	samples := make([]time.Duration, count)
	for i := range samples {
		samples[i] = sample(i)
	}
	return median(samples)
}
