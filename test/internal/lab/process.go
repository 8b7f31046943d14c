package lab

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// A Command is a program to run on a host.
type Command struct {
	Args  []string
	Env   []string
	Stdin string
	Dir   string
	// Timeout is how long Wait waits, if the default is not enough.
	Timeout time.Duration
	// Terminal gives it this process's standard input and output.
	Terminal bool
	// Namespaces are the CLONE_NEW flags of those that it is to have to itself.
	Namespaces uintptr
	// Capabilities, if not nil, are all that it gets.
	Capabilities []uintptr
	// Secrets, if not nil, are the files of a pod's service account.
	Secrets map[string]string
}

// CollectSeldom is for the environment of a Go program that no test measures. It trades memory for CPU.
const CollectSeldom = "GOGC=400"

// bystanders are such programs.
var bystanders = []string{"etcd", "helm", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubeadm", "kubectl", "promtool", "wakeproxy-race"}

// A Process is a command that was started. It is killed when the test ends, or the lab does.
type Process struct {
	cmd            *exec.Cmd
	stdout, stderr buffer
	done           chan struct{}
	timeout        time.Duration
}

type buffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// Start starts a command. Its log is shown if the test fails.
func (h *Host) Start(t T, c Command) *Process {
	t.Helper()
	p := h.start(t, c)
	t.Cleanup(func() {
		fate := "still ran"
		if !p.Running() {
			fate = "had ended with " + p.cmd.ProcessState.String()
		}
		p.Kill()
		if _, report, found := strings.Cut(p.Log(), "WARNING: DATA RACE"); found {
			t.Errorf("%s on %s has a data race:%.6000s", filepath.Base(c.Args[0]), h.Name, report)
		}
		if t.Failed() {
			t.Logf("%s on %s %s:\n%s", filepath.Base(c.Args[0]), h.Name, fate, tail(p.Log()))
		}
	})
	return p
}

func (h *Host) start(t T, c Command) *Process {
	t.Helper()
	p := &Process{cmd: exec.Command(c.Args[0], c.Args[1:]...), done: make(chan struct{}), timeout: cmp.Or(c.Timeout, 2*Patience)}
	p.cmd.Dir = c.Dir
	p.cmd.Env = slices.Concat(p.cmd.Environ(), []string{xtablesLockVariable + "=" + h.xtablesLock}, c.Env)
	if slices.Contains(bystanders, filepath.Base(c.Args[0])) {
		p.cmd.Env = append(p.cmd.Env, CollectSeldom)
	}
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = strings.NewReader(c.Stdin), &p.stdout, &p.stderr
	if c.Terminal {
		p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	}
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Cloneflags: c.Namespaces}
	p.cmd.WaitDelay = time.Second
	started := make(chan error)
	var launch func()
	launch = func() {
		// The thread is changed for the child to inherit, so it is never unlocked and ends with it.
		// The main thread cannot end, and stands for the whole process in /proc.
		if runtime.LockOSThread(); unix.Gettid() == os.Getpid() {
			go launch()
			<-p.done
			runtime.UnlockOSThread()
			return
		}
		defer close(p.done)
		err := h.confine(c)
		if err == nil {
			err = p.cmd.Start()
		}
		if started <- err; err == nil {
			_ = p.cmd.Wait()
		}
	}
	go launch()
	Must(t, <-started)
	return p
}

func (h *Host) confine(c Command) error {
	if err := netns.Set(h.ns); err != nil {
		return err
	}
	if c.Secrets != nil {
		if err := mountSecrets(c.Secrets); err != nil {
			return err
		}
	}
	for capability := range uintptr(64) {
		if c.Capabilities != nil && !slices.Contains(c.Capabilities, capability) {
			_ = unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0) // it fails past the last one
		}
	}
	return nil
}

func mountSecrets(files map[string]string) error {
	const dir = "/var/run/secrets/kubernetes.io/serviceaccount"
	for _, step := range []func() error{
		func() error { return unix.Unshare(unix.CLONE_NEWNS) },
		func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") },
		func() error { return unix.Mount("tmpfs", "/var/run", "tmpfs", 0, "") },
		func() error { return os.MkdirAll(dir, 0o755) },
	} {
		if err := step(); err != nil {
			return fmt.Errorf("making a private /var/run: %w", err)
		}
	}
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// Exec runs a command to its end.
func (h *Host) Exec(t T, c Command) *Process {
	t.Helper()
	p := h.start(t, c)
	p.Wait(t)
	return p
}

// Run runs a program that must succeed, and returns its output.
func (h *Host) Run(t T, args ...string) string {
	t.Helper()
	return h.Feed(t, "", args...)
}

// Feed is Run with an input.
func (h *Host) Feed(t T, stdin string, args ...string) string {
	t.Helper()
	p := h.Exec(t, Command{Args: args, Stdin: stdin})
	if p.Wait(t) != 0 {
		t.Fatalf("%v: %v\n%s", args, p.cmd.ProcessState, tail(p.Log()))
	}
	return p.Output()
}

// Output returns the standard output so far, and Log the standard error.
func (p *Process) Output() string { return p.stdout.String() }
func (p *Process) Log() string    { return p.stderr.String() }

// AwaitLog waits for the log to have every part.
func (p *Process) AwaitLog(t T, parts ...string) {
	t.Helper()
	Eventually(t, func() error { return Has(p.Log(), parts...) })
}

// Signal sends a signal, if the process still runs.
func (p *Process) Signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }

// Running reports whether the process has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait returns the exit code.
func (p *Process) Wait(t T) int {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(p.timeout):
		p.Kill()
		t.Fatalf("%v did not end:\n%s", p.cmd.Args, tail(p.Log()))
	}
	return p.cmd.ProcessState.ExitCode()
}

// Stop ends the process as kubelet would, and returns the exit code.
func (p *Process) Stop(t T) int {
	t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait(t)
}

// Kill ends the process at once.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// CPU returns the time that the process has used, with that of the children it has waited for.
func (p *Process) CPU() time.Duration {
	// A process's clock is exact; its children's time comes only in ticks.
	const schedulerClock, tick = 2, 10 * time.Millisecond
	var own unix.Timespec
	_ = unix.ClockGettime(int32(^p.PID()<<3|schedulerClock), &own)
	total := time.Duration(own.Nano())
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID()))
	if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > 14 {
		for _, field := range fields[13:15] {
			ticks, _ := strconv.Atoi(field)
			total += time.Duration(ticks) * tick
		}
	}
	return total
}

// Memory returns a line of a process's status in bytes, such as VmRSS or VmHWM, or 0 once it ended.
func Memory(pid int, line string) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), line+":")
	var kib int
	_, _ = fmt.Sscan(rest, &kib)
	return kib << 10
}

// LimitDescriptors lowers the process's limit, until the result is called.
func (p *Process) LimitDescriptors(t T, limit uint64) (restore func()) {
	var old unix.Rlimit
	Must(t, unix.Prlimit(p.PID(), unix.RLIMIT_NOFILE, nil, &old))
	Must(t, unix.Prlimit(p.PID(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: old.Max}, nil))
	return func() { Must(t, unix.Prlimit(p.PID(), unix.RLIMIT_NOFILE, &old, nil)) }
}

// NeedDescriptors skips a test unless a process may have so many open.
func NeedDescriptors(t T, count uint64) {
	t.Helper()
	var limit unix.Rlimit
	if Must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)); limit.Max < count {
		lacks(t, fmt.Sprintf("this needs ulimit -Hn %d", count))
	}
}
