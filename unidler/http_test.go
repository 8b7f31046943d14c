package unidler

import (
	"io"
	"net"
	"testing"
	"time"
)

func TestWhatCameBeforeADeadlineIsSeenAfterIt(t *testing.T) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	conn, err := l.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := io.WriteString(client, "GET /healthz HTTP/1.0\r\n\r\n"); err != nil {
		t.Fatal(err)
	}
	hasRequest := func(g peekResult) bool { return g.request != nil }
	for _, wait := range []time.Duration{time.Minute, -time.Second} {
		if !hasRequest(peekUntil(conn, time.Now().Add(wait), hasRequest)) {
			t.Errorf("with a deadline in %v, it has seen no request", wait)
		}
	}
}
