// Command echo is the lab's server as a real pod: it says who reached whom, and then echoes. It prints the
// time at which it begins to listen.
package main

import (
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func main() {
	delay := flag.Duration("delay", 0, "how long it takes to start")
	flag.Parse()
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	time.Sleep(*delay)
	fmt.Println(time.Now().Format(time.RFC3339Nano))
	finish := lab.ServeInPod()
	<-stop
	finish()
}
