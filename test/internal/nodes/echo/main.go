// Command echo is the lab's server as a real pod: it says who reached whom, and then echoes.
package main

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	lab.ServeInPod()
	<-stop
}
