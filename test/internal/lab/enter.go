package lab

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/wakeproxy/wakeproxy/test/isolate"
)

const (
	rootVariable        = "WAKEPROXY_LAB_ROOT"
	xtablesLockVariable = "XTABLES_LOCKFILE"

	// AsIfOutside is for the environment of a program that is to make a lab of its own.
	AsIfOutside = rootVariable + "="
)

// Root returns the top of the checkout.
func Root() string { return os.Getenv(rootVariable) }

// Scratch returns the path of a file in the lab's own folder, which is removed at the end.
func Scratch(name string) string { return filepath.Join(os.TempDir(), name) }

// A Preparation is work that comes before the lab is entered, such as a build or a download. Root and
// Scratch work in it. Its clean-ups run after the lab has ended, however that ends.
type Preparation func(T)

// Main is the TestMain of every package that uses the lab.
func Main(m *testing.M, preparations ...Preparation) {
	isolate.Run(m, func() error { return enter(preparations) })
}

// enter runs this program again in a network namespace of its own, and exits as it does. It returns
// nil only in that second run.
func enter(preparations []Preparation) error {
	if Root() != "" {
		if links, err := net.Interfaces(); err != nil || len(links) > 1 && links[1].Flags&net.FlagUp != 0 {
			return fmt.Errorf("%s is set, but this is not an empty network namespace", rootVariable)
		}
		return nil
	}
	// This process stays to clean up, whatever ends the other.
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	var code int
	var err error
	outside := &Script{}
	outside.Scope(func(s *Script) {
		setEnvironment(s)
		buildWakeproxy(s)
		for _, prepare := range preparations {
			prepare(s)
		}
		code, err = isolate.Rerun(signals)
	})
	if err != nil {
		return err
	}
	if outside.Failed() {
		code = 1
	}
	os.Exit(code)
	return nil
}

func setEnvironment(t T) {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		t.Fatalf("finding the checkout: %v", err)
	}
	root := filepath.Dir(strings.TrimSpace(string(module)))
	scratch, err := os.MkdirTemp("", "lab")
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(scratch) })
	for name, value := range map[string]string{
		rootVariable:              root,
		"TMPDIR":                  scratch,
		xtablesLockVariable:       filepath.Join(scratch, "xtables.lock"),
		"KUBECONFIG":              os.DevNull,
		"KUBERNETES_SERVICE_HOST": "",
		"PATH":                    filepath.Join(root, ".tools", "env", "bin") + ":" + os.Getenv("PATH") + ":/usr/sbin:/sbin",
	} {
		Must(t, os.Setenv(name, value))
	}
}
