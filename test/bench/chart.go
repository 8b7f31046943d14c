package main

import (
	"fmt"
	"os"
	"strings"
	"time"
)

// writeChart draws a group of bars for each figure, in the order of compare's proxies.
func writeChart(path, title string, results []figures) error {
	const left, width, bar, gap = 170, 440, 20, 34
	names := []string{"wakeproxy nftables", "wakeproxy iptables", "kube-proxy nftables", "kube-proxy iptables"}
	colours := []string{"#0b6bcb", "#6fb1f0", "#6b7280", "#b4b9c2"}
	duration := func(of func(figures) time.Duration) func(figures) (float64, string) {
		return func(f figures) (float64, string) { return float64(of(f)), show(of(f)) }
	}
	var body strings.Builder
	y := 24
	fmt.Fprintf(&body, `<text x="10" y="%d" font-size="15" font-weight="bold">Services × endpoints: %s. Shorter is better.</text>`+"\n", y, title)
	for _, group := range []struct {
		name string
		of   func(figures) (float64, string)
	}{
		{"Process start to all Services answering", duration(func(f figures) time.Duration { return f.start })},
		{"A step of a rolling update, until it is in the kernel", duration(func(f figures) time.Duration { return f.change })},
		{"CPU for each change", duration(func(f figures) time.Duration { return f.cpu })},
		{"Peak memory", func(f figures) (float64, string) { return float64(f.memory), mebibytes(f.memory) }},
	} {
		y += gap
		fmt.Fprintf(&body, `<text x="10" y="%d" font-weight="bold">%s</text>`+"\n", y, group.name)
		longest := 0.0
		for _, f := range results {
			value, _ := group.of(f)
			longest = max(longest, value)
		}
		for i, f := range results {
			y += bar
			value, label := group.of(f)
			length := max(1, int(width*value/longest))
			fmt.Fprintf(&body, `<text x="20" y="%d">%s</text><rect x="%d" y="%d" width="%d" height="15" fill="%s"/><text x="%d" y="%d">%s</text>`+"\n",
				y, names[i], left, y-12, length, colours[i], left+length+6, y, label)
		}
	}
	return os.WriteFile(path, fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="700" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, y+16, &body), 0o644)
}
