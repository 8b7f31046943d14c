// Package lab builds clusters out of network namespaces, with real packets and a real control
// plane. Everything happens inside namespaces that the lab made, which have no route out. It must
// not know how any proxy works.
package lab

import (
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/test/isolate"
)

// T is what the lab needs of a test. A Script provides it to programs.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
	Errorf(format string, args ...any)
	Logf(format string, args ...any)
	Skipf(format string, args ...any)
	Failed() bool
	Cleanup(func())
	TempDir() string
}

// Need skips a test for want of a program, and under CI fails it.
func Need(t T, programs ...string) {
	t.Helper()
	for _, p := range programs {
		if _, err := exec.LookPath(p); err != nil {
			lacks(t, p+" is not installed; make tools installs it (as root, for Debian's packages)")
		}
	}
}

// NeedRoot skips a test that a user namespace is not enough for, and under CI fails it.
func NeedRoot(t T, what string) {
	t.Helper()
	if inUserNamespace(t) {
		lacks(t, what+" need root")
	}
}

func inUserNamespace(t T) bool {
	return !strings.Contains(Self().Read(t, "/proc/self/uid_map"), "4294967295")
}

// lacks skips a test that this machine cannot run, and under CI fails it.
func lacks(t T, what string) {
	t.Helper()
	if isolate.InCI() {
		t.Fatalf("%s", what)
	}
	t.Skipf("SKIPPED: %s", what)
}

// Must stops at an error.
func Must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Patience is how long Eventually tries. It only finds what hangs, and must outlast any busy machine.
const Patience = 90 * time.Second

// LongestStall is how long a busy machine may hold up any process, or all of them.
const LongestStall = 15 * time.Second

// Prompt is the timeout for an answer that needs no wake.
const Prompt = 2 * LongestStall

// Eventually tries until check returns nil.
func Eventually(t T, check func() error) {
	t.Helper()
	Within(t, Patience, check)
}

// Within tries until check returns nil, for a limited time.
func Within(t T, limit time.Duration, check func() error) {
	t.Helper()
	began := time.Now()
	for {
		checking := time.Now()
		err := check()
		took := time.Since(checking)
		waited := time.Since(began)
		if err == nil {
			return
		}
		if waited > limit {
			t.Fatalf("after %v: %v", limit, err)
		}
		// Many checks start a program, and would starve what they wait for.
		time.Sleep(min(2*time.Millisecond+waited/8, 500*time.Millisecond) + min(2*took, 500*time.Millisecond))
	}
}

// Throughout fails if check ever returns an error in a period.
func Throughout(t T, period time.Duration, check func() error) {
	t.Helper()
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		Must(t, check())
	}
}

// NoSooner returns an error unless a period has passed. If since is from before the cause of what has just been seen,
// no stall can fail it.
func NoSooner(what string, since time.Time, period time.Duration) error {
	if took := time.Since(since); took < period {
		return fmt.Errorf("%s came after %v, want at least %v", what, took, period)
	}
	return nil
}

// Equal returns an error unless two values are the same.
func Equal[V comparable](what string, got, want V) error {
	if got != want {
		return fmt.Errorf("%s is %v, want %v", what, got, want)
	}
	return nil
}

// Has returns an error unless a text has every part.
func Has(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is not in:\n%s", part, tail(text))
		}
	}
	return nil
}

func tail(text string) string { return text[max(0, len(text)-6000):] }
