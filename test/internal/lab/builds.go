package lab

import (
	"cmp"
	"os"
	"os/exec"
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
