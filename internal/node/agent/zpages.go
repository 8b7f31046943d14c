package agent

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
)

// A zpage is the start of the JSON form of /flagz and /statusz, which every Kubernetes component has. Their own
// types are in k8s.io/apiserver, which is too large a dependency for two pages.
type zpage struct {
	metav1.TypeMeta
	Metadata metav1.ObjectMeta `json:"metadata"`
}

func newZPage(kind string) zpage {
	return zpage{metav1.TypeMeta{APIVersion: "config.k8s.io/v1beta1", Kind: kind}, metav1.ObjectMeta{Name: process.Name()}}
}

func wantsJSON(r *http.Request) bool {
	return strings.Contains(r.Header.Get("Accept"), runtime.ContentTypeJSON)
}

func flagz(flags map[string]string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if wantsJSON(r) {
			httpserver.JSON(w, struct {
				zpage
				Flags map[string]string `json:"flags"`
			}{newZPage("Flagz"), flags})
			return
		}
		text := httpserver.Text(w)
		fmt.Fprintf(text, "%s flagz\n\n", process.Name())
		for _, name := range slices.Sorted(maps.Keys(flags)) {
			fmt.Fprintf(text, "%s=%s\n", name, flags[name])
		}
	}
}

func statusz(started time.Time, paths []string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		build := process.ThisBuild()
		uptime := time.Since(started).Round(time.Second)
		if wantsJSON(r) {
			httpserver.JSON(w, struct {
				zpage
				StartTime     metav1.Time `json:"startTime"`
				UptimeSeconds int64       `json:"uptimeSeconds"`
				GoVersion     string      `json:"goVersion"`
				BinaryVersion string      `json:"binaryVersion"`
				Paths         []string    `json:"paths"`
			}{newZPage("Statusz"), metav1.NewTime(started), int64(uptime.Seconds()), build.GoVersion, build.Version, paths})
			return
		}
		fmt.Fprintf(httpserver.Text(w), "%s statusz\n\nStarted: %s\nUp: %v\nGo version: %s\nBinary version: %s\nPaths: %s\n",
			process.Name(), started.Format(time.UnixDate), uptime, build.GoVersion, build.Version, strings.Join(paths, " "))
	}
}
