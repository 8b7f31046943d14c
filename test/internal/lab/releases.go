package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// A Release is the commit of one.
type Release string

func (r Release) String() string { return string(r[:7]) }

// Releases returns those that hack/releases lists, oldest first.
func Releases(t T) (all []Release) {
	text, err := os.ReadFile(filepath.Join(Root(), "hack", "releases"))
	Must(t, err)
	for _, commit := range strings.Fields(string(text)) {
		all = append(all, Release(commit))
	}
	return all
}

// LastRelease returns the release whose interfaces today's code must keep.
func LastRelease(t T) Release {
	all := Releases(t)
	return all[len(all)-1]
}

// BuildReleases is the Preparation for tests of what any release has stored.
func BuildReleases(t T) {
	for _, r := range Releases(t) {
		r.build(t)
	}
}

// BuildLastRelease is the Preparation for tests that need no earlier one.
func BuildLastRelease(t T) { LastRelease(t).build(t) }

func (r Release) build(t T) {
	if exec.Command("git", "-C", Root(), "cat-file", "-e", string(r)).Run() != nil {
		return // Checkout says so, to the tests that ask for it
	}
	checkout := Scratch(r.String())
	Must(t, os.Mkdir(checkout, 0o755))
	RunOutside(t, Root(), "git", "archive", "--output", checkout+".tar", string(r))
	RunOutside(t, checkout, "tar", "--extract", "--file", checkout+".tar")
	Build(t, checkout, "./cmd/wakeproxy", "wakeproxy")
}

// Checkout returns the folder with the release's files.
func (r Release) Checkout(t T) string {
	t.Helper()
	checkout := Scratch(r.String())
	if _, err := os.Stat(checkout); err != nil {
		lacks(t, "this checkout lacks the release "+r.String()+"; git fetch --unshallow gets it")
	}
	return checkout
}

// Binary returns the path of the release's wakeproxy.
func (r Release) Binary(t T) string {
	t.Helper()
	return filepath.Join(r.Checkout(t), "wakeproxy")
}
