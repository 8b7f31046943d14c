package httpserver

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// serve returns a way to connect to a new server.
func serve(t *testing.T) (dial func() net.Conn) {
	l := listen(t)
	server := New(http.HandlerFunc(AnswerOK))
	t.Cleanup(func() { server.Close() })
	go func() { _ = server.Serve(l) }()
	return func() net.Conn {
		conn, err := net.Dial("tcp", l.Addr().String())
		must(t, err)
		t.Cleanup(func() { conn.Close() })
		return conn
	}
}

// ask returns the status of an answer, or 0 if the connection has ended.
func ask(conn net.Conn, header string) int {
	_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: node\r\nX: "+header+"\r\n\r\n")
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return 0
	}
	response.Body.Close()
	return response.StatusCode
}

func TestANewcomerDisplacesTheQuietest(t *testing.T) {
	dial := serve(t)
	var conns []net.Conn
	for range maxConnections {
		conns = append(conns, dial())
		ask(conns[len(conns)-1], "")
	}
	ask(conns[0], "")
	if got := ask(dial(), ""); got != http.StatusOK {
		t.Fatalf("the newcomer got %d", got)
	}
	if got := ask(conns[0], ""); got != http.StatusOK {
		t.Errorf("the oldest connection, which was just used, got %d", got)
	}
	ended := 0
	for _, conn := range conns {
		if ask(conn, "") == 0 {
			ended++
		}
	}
	if ended != 1 {
		t.Errorf("%d connections were ended, want 1", ended)
	}
}

func TestALongHeaderIsRefused(t *testing.T) {
	if got := ask(serve(t)(), strings.Repeat("x", 32<<10)); got != http.StatusRequestHeaderFieldsTooLarge {
		t.Errorf("got %d", got)
	}
}

func TestABusyPort(t *testing.T) {
	other := listen(t)
	address := other.Addr().String()
	if err := Run(t.Context(), address, nil, func(err error) error { return err }); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("told to give up, it returned %v", err)
	}

	ctx, cancel := context.WithCancel(t.Context())
	keepTrying := func(error) error {
		cancel()
		return nil
	}
	if err := Run(ctx, address, nil, keepTrying); err != nil {
		t.Errorf("ended while it waited, it returned %v", err)
	}

	l, err := Listen(t.Context(), address, func(error) error { return other.Close() })
	must(t, err)
	must(t, l.Close())
}

func TestNoAnswerPassesForAPage(t *testing.T) {
	const page = "<html><script>"
	for want, write := range map[string]func(http.ResponseWriter){
		"text/plain; charset=utf-8": func(w http.ResponseWriter) { _, _ = io.WriteString(Text(w), page) },
		"application/json":          func(w http.ResponseWriter) { JSON(w, page) },
	} {
		recorder := httptest.NewRecorder()
		write(recorder)
		if h := recorder.Header(); h.Get("Content-Type") != want || h.Get("X-Content-Type-Options") != "nosniff" {
			t.Errorf("the headers are %v, want %s and nosniff", h, want)
		}
	}
}
