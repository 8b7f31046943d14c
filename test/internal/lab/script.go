package lab

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
)

// A Script is the T of a program such as the demo.
type Script struct {
	parent   *Script
	failed   atomic.Bool
	mu       sync.Mutex
	cleanups []func()
}

// Run runs a program in the lab.
func Run(program func(*Script), preparations ...Preparation) {
	s := &Script{}
	Must(s, enter(preparations))
	s.Scope(program)
	if s.Failed() {
		os.Exit(1)
	}
}

// Scope runs a part of the program, and then its clean-ups.
func (s *Script) Scope(part func(*Script)) {
	child := &Script{parent: s}
	defer child.clean()
	part(child)
}

func (s *Script) clean() {
	s.mu.Lock()
	cleanups := s.cleanups
	s.cleanups = nil
	s.mu.Unlock()
	for _, do := range slices.Backward(cleanups) {
		do()
	}
}

// Helper implements T, as do the methods that follow.
func (s *Script) Helper() {}

func (s *Script) Failed() bool { return s.failed.Load() }

func (s *Script) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (s *Script) Errorf(format string, args ...any) {
	s.Logf(format, args...)
	for ; s != nil; s = s.parent {
		s.failed.Store(true)
	}
}

func (s *Script) Fatalf(format string, args ...any) {
	for s.Errorf(format, args...); s != nil; s = s.parent {
		s.clean()
	}
	os.Exit(1)
}

func (s *Script) Skipf(format string, args ...any) { s.Fatalf(format, args...) }

func (s *Script) Cleanup(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, do)
}

func (s *Script) TempDir() string {
	dir, err := os.MkdirTemp("", "script") // inside the lab's scratch folder, which is removed at the end
	Must(s, err)
	return dir
}
