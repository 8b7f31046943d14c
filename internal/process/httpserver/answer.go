package httpserver

import (
	"encoding/json"
	"io"
	"net/http"
)

// Text marks an answer as plain text, and returns where to write it.
func Text(w http.ResponseWriter) io.Writer {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	return w
}

// JSON answers with a value.
func JSON[T any](w http.ResponseWriter, value T) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_ = json.NewEncoder(w).Encode(value) // it fails only if the client has gone
}

// AnswerOK is a handler that says ok.
func AnswerOK(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(Text(w), "ok") }
