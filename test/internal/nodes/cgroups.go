package nodes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A CgroupVersion is the kind of hierarchy that a node has.
type CgroupVersion int

// The versions. A machine in hybrid mode can give its nodes either.
const (
	CgroupV1 CgroupVersion = 1
	CgroupV2 CgroupVersion = 2
)

// A cgroup is a folder in one hierarchy.
type cgroup struct {
	// Controllers is the hierarchy's name in /proc/self/cgroup, which is empty for version 2.
	Controllers string
	Dir         string
}

func (g cgroup) version() CgroupVersion {
	if g.Controllers == "" {
		return CgroupV2
	}
	return CgroupV1
}

// ownCgroups returns those that this process is in, as far as they are mounted.
func ownCgroups(t lab.T) (own []cgroup) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	lab.Must(t, err)
	text, err := os.ReadFile("/proc/self/cgroup")
	lab.Must(t, err)
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controllers, path := fields[1], fields[2]
		first, _, _ := strings.Cut(controllers, ",")
		for _, m := range mounts {
			isHierarchy := m.FSType == "cgroup2" && first == "" || slices.Contains(strings.Split(m.VFSOptions, ","), first)
			below, err := filepath.Rel(m.Root, path)
			if isHierarchy && err == nil && filepath.IsLocal(below) {
				own = append(own, cgroup{controllers, filepath.Join(m.Mountpoint, below)})
				break
			}
		}
	}
	return own
}

// labCgroups returns the children of this process's cgroups that have all of this lab's nodes.
func labCgroups(t lab.T) []cgroup {
	all := ownCgroups(t)
	for i := range all {
		all[i].Dir = filepath.Join(all[i].Dir, "wakeproxy-"+filepath.Base(lab.Scratch("")))
	}
	return all
}

// newCgroups makes a node's, in one version or, if the machine lacks that, in the other.
func newCgroups(t lab.T, wanted CgroupVersion) (made []cgroup) {
	parents := labCgroups(t)
	// In hybrid mode, version 1 has the controllers. Some machines keep only a named hierarchy of it.
	version := CgroupV2
	hasV1 := slices.ContainsFunc(parents, func(g cgroup) bool { return g.Controllers == "memory" })
	hasV2 := slices.ContainsFunc(parents, func(g cgroup) bool { return g.version() == CgroupV2 })
	if hasV1 && (wanted != CgroupV2 || !hasV2) {
		version = CgroupV1
	}
	name := fmt.Sprint("node", serial.Add(1))
	for _, parent := range parents {
		if parent.version() == version {
			child := cgroup{parent.Controllers, filepath.Join(parent.Dir, name)}
			child.make(t)
			made = append(made, child)
		}
	}
	if len(made) == 0 {
		t.Fatalf("this machine has no cgroups mounted")
	}
	return made
}

// make creates the cgroup until the end of t.
func (g cgroup) make(t lab.T) {
	lab.Must(t, os.Mkdir(g.Dir, 0o755))
	t.Cleanup(func() {
		// The last processes may take a moment to leave.
		lab.Eventually(t, func() error { return removeCgroup(g.Dir) })
	})
	if !strings.Contains(g.Controllers, "cpuset") {
		return
	}
	// A new cpuset is empty, and takes no process.
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		inherited, err := os.ReadFile(filepath.Join(g.Dir, "..", file))
		lab.Must(t, err)
		lab.Must(t, os.WriteFile(filepath.Join(g.Dir, file), inherited, 0))
	}
}

// weighAsManyThreads is for the cgroup that has all nodes. By default the scheduler gives a cgroup of version 1 no
// more than it gives one thread outside, so on a busy machine those nodes would stand still for seconds.
func (g cgroup) weighAsManyThreads(t lab.T) {
	const oneThread, threads = 1024, 8
	if slices.Contains(strings.Split(g.Controllers, ","), "cpu") {
		lab.Must(t, os.WriteFile(filepath.Join(g.Dir, "cpu.shares"), fmt.Append(nil, threads*oneThread), 0))
	}
}

// removeCgroup removes only folders: their files go with them, and cannot be removed before.
func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.Remove(dir))
}
