package lab

import (
	"io"
	"net"
	"net/http"
	"time"
)

// GRPCHealthPath is what kubelet's gRPC probe asks for.
const GRPCHealthPath = "/grpc.health.v1.Health/Check"

// AnswerGRPCHealth says that the server is serving.
func AnswerGRPCHealth(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/grpc")
	w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	_, _ = io.WriteString(w, "\x00\x00\x00\x00\x02\x08\x01") // one message, with the status SERVING
}

// ServeGRPC serves HTTP/1 and, with no TLS, HTTP/2, until the listener is closed.
func ServeGRPC(l net.Listener, handler http.HandlerFunc) error {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute, Protocols: &http.Protocols{}}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	return server.Serve(l)
}
