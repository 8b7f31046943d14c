package main

import (
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

// version is set by the linker in a release.
var version string

type build struct{ Version, Commit, Date, TreeState, GoVersion, Platform string }

func thisBuild() build {
	b := build{Version: version, TreeState: "clean", GoVersion: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		if b.Version == "" && strings.HasPrefix(info.Main.Version, "v") {
			b.Version = info.Main.Version
		}
		for _, s := range info.Settings {
			switch {
			case s.Key == "vcs.revision":
				b.Commit = s.Value
			case s.Key == "vcs.time":
				b.Date = s.Value
			case s.Key == "vcs.modified" && s.Value == "true":
				b.TreeState = "dirty"
			}
		}
	}
	if b.Version == "" {
		b.Version = "v0.0.0-dev"
	}
	return b
}

// printVersion acts on --version, and reports whether that is all there is to do. As with
// kube-proxy, a value that is a version replaces the one reported.
func printVersion(w io.Writer, value string) (done bool, err error) {
	switch {
	case value == "true":
		_, err = fmt.Fprintln(w, "wakeproxy", thisBuild().Version)
	case value == "raw":
		_, err = fmt.Fprintf(w, "%+v\n", thisBuild())
	case strings.HasPrefix(value, "v"):
		version = value
		return false, nil
	case value == "false":
		return false, nil
	default:
		err = fmt.Errorf("--version is %q; want no value, raw, or a version to report", value)
	}
	return true, err
}

// buildInfo returns the gauge by which dashboards tell a component's version.
func buildInfo() prometheus.Gauge {
	b := thisBuild()
	major, rest, _ := strings.Cut(strings.TrimPrefix(b.Version, "v"), ".")
	minor, _, _ := strings.Cut(rest, ".")
	g := prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "kubernetes_build_info", Help: "Always 1, with wakeproxy's version in its labels.",
		ConstLabels: prometheus.Labels{
			"major": major, "minor": minor, "git_version": b.Version, "git_commit": b.Commit, "git_tree_state": b.TreeState,
			"build_date": b.Date, "go_version": b.GoVersion, "compiler": runtime.Compiler, "platform": b.Platform,
		},
	})
	g.Set(1)
	return g
}
