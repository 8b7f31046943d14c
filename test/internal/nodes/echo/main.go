// Command echo is the lab's server as a real pod: it says who reached whom, and then echoes. It prints the
// time at which it begins to listen.
package main

import (
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func main() {
	delay := flag.Duration("delay", 0, "how long it takes to start")
	grpc := flag.String("grpc", "", "an address at which it also answers gRPC health checks")
	flag.Parse()
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	time.Sleep(*delay)
	fmt.Println(time.Now().Format(time.RFC3339Nano))
	finish := lab.ServeInPod()
	if *grpc != "" {
		l, err := net.Listen("tcp", *grpc)
		if err != nil {
			log.Fatal(err)
		}
		go func() { log.Fatal(lab.ServeGRPC(l, lab.AnswerGRPCHealth)) }()
	}
	<-stop
	finish()
}
