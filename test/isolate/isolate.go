// Package isolate runs a test program in a network namespace of its own, where its sockets and rules
// cannot meet the machine's. Only tests may import it.
package isolate

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// insideVariable is set for the second run.
const insideVariable = "WAKEPROXY_ISOLATED"

// ErrNoNamespaces is for a user who may not make one.
var ErrNoNamespaces = errors.New("cannot make a network namespace: run as root, or allow user namespaces " +
	"(on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)")

// InCI reports whether a test must fail where it would otherwise be skipped.
func InCI() bool { return os.Getenv("CI") == "true" }

// Main is the TestMain of a package whose tests need only the loopback interface.
func Main(m *testing.M) {
	Run(m, func() error {
		if os.Getenv(insideVariable) != "" {
			return loopbackUp()
		}
		code, err := Rerun(nil, insideVariable+"=true")
		if err == nil {
			os.Exit(code)
		}
		return err
	})
}

// Run runs the tests once enter has returned, which it does only in the namespace or with an error.
func Run(m *testing.M, enter func() error) {
	err := enter()
	if errors.Is(err, ErrNoNamespaces) && !InCI() {
		fmt.Println("SKIPPED: every test of this package:", err)
		return
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// Rerun runs this program again in a new network namespace, and in a user namespace unless it is root. It
// passes the first signal on, and returns the exit code.
func Rerun(signals <-chan os.Signal, environment ...string) (int, error) {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Stdin = os.Stdin
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	cmd.Env = append(os.Environ(), "NO_PROXY=*", "no_proxy=*")
	cmd.Env = append(cmd.Env, environment...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	runtime.LockOSThread() // the death signal follows the thread
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("%w: %w", ErrNoNamespaces, err)
	}
	go func() { _ = cmd.Process.Signal(<-signals) }()
	_ = cmd.Wait()
	return cmd.ProcessState.ExitCode(), nil
}

func loopbackUp() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
