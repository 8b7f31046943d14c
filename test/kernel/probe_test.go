package kernel

import (
	"net/http"
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// Until its rules are written, a Service that has woken still has connections coming to the node.
func TestProbesStayGreenWhileTheEndOfAWakeIsWritten(t *testing.T) {
	awake := held(0).Annotated(annotation.ProbePaths, "/healthz")
	awake.Ports = nil // with UDP, whose port stays held for a moment after the wake
	r := newRig(t, 100, awake.Annotated(annotation.IdledAt, "2001-09-09T01:46:40Z"))
	var page lab.Page
	r.beforeWrite = func() { page = network().Pod().Patient().Get("http://" + awake.IP + ":80/healthz") }
	r.put(t, awake.With("10.244.1.10"))
	<-r.commits
	lab.Must(t, page.Is(http.StatusOK))
}
