package lab

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// binaryVariable names a binary to test in place of a fresh build.
const binaryVariable = "WAKEPROXY_BINARY"

// noDebugInfo halves the time to link. Stack traces do not need it.
const noDebugInfo = "-ldflags=-w"

// Wakeproxy returns the path of the binary under test.
func Wakeproxy() string { return cmp.Or(os.Getenv(binaryVariable), Scratch("wakeproxy")) }

func buildWakeproxy(t T) {
	if os.Getenv(binaryVariable) == "" {
		Build(t, Root(), "./cmd/wakeproxy", Wakeproxy())
	}
}

// Build compiles a program of a checkout, for a Preparation.
func Build(t T, checkout, program, binary string) {
	RunOutside(t, checkout, "env", "CGO_ENABLED=0", "go", "build", noDebugInfo, "-o", binary, program)
}

// RunOutside runs a program that must succeed, for a Preparation.
func RunOutside(t T, dir string, args ...string) {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", args, err, output)
	}
}

// BuildWithRaceDetector prepares the binary that controllers, and proxies that ask for it, then run.
func BuildWithRaceDetector(t T) {
	RunOutside(t, Root(), "env", "CGO_ENABLED=1", "go", "build", noDebugInfo, "-race", "-o", Scratch("wakeproxy-race"), "./cmd/wakeproxy")
}

// raceBinary is the plain one where none was prepared, as in the benchmark.
func raceBinary() string {
	if _, err := os.Stat(Scratch("wakeproxy-race")); err != nil {
		return Wakeproxy()
	}
	return Scratch("wakeproxy-race")
}

// BuildReleased prepares the last release, from the commit that hack/released-commit names.
func BuildReleased(t T) {
	text, err := os.ReadFile(filepath.Join(Root(), "hack", "released-commit"))
	Must(t, err)
	commit := strings.TrimSpace(string(text))
	if exec.Command("git", "-C", Root(), "cat-file", "-e", commit).Run() != nil {
		return // Released says so, to the tests that ask for it
	}
	checkout := Scratch("released")
	Must(t, os.Mkdir(checkout, 0o755))
	RunOutside(t, Root(), "git", "archive", "--output", checkout+".tar", commit)
	RunOutside(t, checkout, "tar", "--extract", "--file", checkout+".tar")
	Build(t, checkout, "./cmd/wakeproxy", "wakeproxy")
}

// Released returns the path of the last release's binary, which is at the top of its checkout.
func Released(t T) string {
	t.Helper()
	binary := Scratch("released/wakeproxy")
	if _, err := os.Stat(binary); err != nil {
		lacks(t, "this checkout lacks the released commit; git fetch --unshallow gets it")
	}
	return binary
}
