// Package lab builds clusters out of network namespaces, with real packets and a real control
// plane. Everything happens inside namespaces that the lab made, which have no route out. It must
// not know how any proxy works.
package lab

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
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

const (
	rootVariable   = "WAKEPROXY_LAB_ROOT"
	binaryVariable = "WAKEPROXY_BINARY"
)

// Root returns the top of the checkout.
func Root() string { return os.Getenv(rootVariable) }

// Wakeproxy returns the path of the binary under test.
func Wakeproxy() string { return os.Getenv(binaryVariable) }

var errNoNamespaces = errors.New("cannot make a network namespace: run as root, or allow user namespaces " +
	"(on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)")

// enter runs this program again in a network namespace of its own, and exits as it does. It returns
// nil only in that second run.
func enter() error {
	if Root() != "" {
		if links, err := net.Interfaces(); err != nil || len(links) > 1 && links[1].Flags&net.FlagUp != 0 {
			return fmt.Errorf("%s is set, but this is not an empty network namespace", rootVariable)
		}
		return nil
	}
	code, err := runInside()
	if err == nil {
		os.Exit(code)
	}
	return err
}

func runInside() (int, error) {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return 0, fmt.Errorf("finding the checkout: %w", err)
	}
	root := filepath.Dir(strings.TrimSpace(string(module)))
	scratch, err := os.MkdirTemp("", "lab")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(scratch)
	binary := os.Getenv(binaryVariable)
	if binary == "" {
		binary = filepath.Join(scratch, "wakeproxy")
		build := exec.Command("go", "build", "-o", binary, "./cmd/wakeproxy")
		build.Dir, build.Env, build.Stderr = root, append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		if err := build.Run(); err != nil {
			return 0, fmt.Errorf("building wakeproxy: %w", err)
		}
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), rootVariable+"="+root, binaryVariable+"="+binary, "TMPDIR="+scratch,
		"XTABLES_LOCKFILE="+filepath.Join(scratch, "xtables.lock"), "KUBECONFIG="+os.DevNull, "KUBERNETES_SERVICE_HOST=", "NO_PROXY=*", "no_proxy=*",
		"PATH="+filepath.Join(root, ".tools", "env", "bin")+":"+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	runtime.LockOSThread()                               // the death signal follows the thread
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // the child gets it too; stay to clean up
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("%w: %w", errNoNamespaces, err)
	}
	_ = cmd.Wait()
	return cmd.ProcessState.ExitCode(), nil
}

func inCI() bool { return os.Getenv("CI") == "true" }

// Main is the TestMain of every package that uses the lab.
func Main(m *testing.M) {
	if err := enter(); errors.Is(err, errNoNamespaces) && !inCI() {
		fmt.Println("SKIPPED: every test of this package:", err)
		return
	} else if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(m.Run())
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

// lacks skips a test that this machine cannot run, and under CI fails it.
func lacks(t T, what string) {
	t.Helper()
	if inCI() {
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

// Patience is how long Eventually tries.
const Patience = 45 * time.Second

// Eventually tries until check returns nil.
func Eventually(t T, check func() error) {
	t.Helper()
	Within(t, Patience, check)
}

// Within tries until check returns nil, for a limited time.
func Within(t T, limit time.Duration, check func() error) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", limit, err)
		}
		time.Sleep(pause)
	}
}

// Throughout fails if check ever returns an error in a period.
func Throughout(t T, period time.Duration, check func() error) {
	t.Helper()
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		Must(t, check())
	}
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
