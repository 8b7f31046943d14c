package nodes

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// machineVariable has the JSON of a machine, in the process that is to boot it.
const machineVariable = "WAKEPROXY_LAB_MACHINE"

// A machine is what a node's first process needs to know.
type machine struct {
	Name string
	// Layers are the folders of its root file system, topmost first.
	Layers []string
	// Dir is an empty folder, over which it mounts the memory that takes all of its writes.
	Dir     string
	Kubelet string
	Cgroups []cgroup
}

// supervise is a node's init. When it ends, so does every process of the node.
const supervise = `
containerd &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
kubelet $(cat /etc/kubernetes/kubelet.flags) &
wait -n`

// kubeletSysctls are the whole machine's. kubelet sets them, and exits if it cannot, so it gets plain
// files that have the right values.
var kubeletSysctls = map[string]string{
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/keys/root_maxbytes": "25000000",
}

// BootIfAsked must come first in a program that makes clusters, as each node begins as a copy of that
// program. In such a copy it does not return.
func BootIfAsked() {
	text := os.Getenv(machineVariable)
	if text == "" {
		return
	}
	t := &lab.Script{}
	if os.Getpid() != 1 {
		t.Fatalf("%s is set, but this is not the first process of new namespaces", machineVariable)
	}
	var m machine
	lab.Must(t, json.Unmarshal([]byte(text), &m))
	// The cgroup namespace and the death signal belong to a thread, and pass to what it executes.
	runtime.LockOSThread()
	lab.Must(t, unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0))
	for _, g := range m.Cgroups {
		lab.Must(t, os.WriteFile(filepath.Join(g.Dir, "cgroup.procs"), []byte("0"), 0))
	}
	lab.Must(t, unix.Unshare(unix.CLONE_NEWCGROUP))
	lab.Must(t, unix.Sethostname([]byte(m.Name)))
	// Keys that are typed at the terminal of make cluster are not for the nodes.
	_, err := unix.Setsid()
	lab.Must(t, err)
	unix.Umask(0o022)
	m.enterRoot(t)
	mountKernel(t)
	m.mountCgroups(t)
	lab.Must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""))
	lab.Must(t, unix.Exec("/bin/bash", []string{"bash", "-c", supervise}, []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin", lab.CollectSeldom}))
}

func mount(t lab.T, kind, dir string, flags uintptr, options string) {
	lab.Must(t, os.MkdirAll(dir, 0o755))
	if err := unix.Mount(kind, dir, kind, flags, options); err != nil {
		t.Fatalf("mounting %s on %s: %v", kind, dir, err)
	}
}

func bind(t lab.T, from, to string) {
	if err := unix.Mount(from, to, "", unix.MS_BIND, ""); err != nil {
		t.Fatalf("binding %s to %s: %v", from, to, err)
	}
}

func makeReadOnly(t lab.T, path string) {
	lab.Must(t, unix.Mount("", path, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
}

// enterRoot leaves the machine's own files behind.
func (m machine) enterRoot(t lab.T) {
	lab.Must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	mount(t, "tmpfs", m.Dir, 0, "")
	lab.Must(t, os.Chdir(m.Dir))
	lab.Must(t, os.Mkdir("upper", 0o755))
	lab.Must(t, os.Mkdir("work", 0o755))
	mount(t, "overlay", "root", 0, fmt.Sprintf("lowerdir=%s,upperdir=upper,workdir=work", strings.Join(m.Layers, ":")))
	lab.Must(t, os.Chdir("root"))
	// containerd's own overlays cannot have their upper layers on another.
	mount(t, "tmpfs", "var/lib", 0, "mode=755")
	mount(t, "tmpfs", "run", 0, "mode=755")
	mount(t, "tmpfs", "dev", 0, "mode=755")
	borrow := func(from, to string) {
		lab.Must(t, os.MkdirAll(filepath.Dir(to), 0o755))
		lab.Must(t, os.WriteFile(to, nil, 0o755))
		bind(t, from, to)
	}
	for _, device := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		borrow("/dev/"+device, "dev/"+device)
	}
	// kubelet insists on the kernel's log, which is the whole machine's.
	borrow("/dev/null", "dev/kmsg")
	borrow(m.Kubelet, "usr/local/bin/kubelet")
	makeReadOnly(t, "usr/local/bin/kubelet")
	lab.Must(t, unix.PivotRoot(".", "."))
	lab.Must(t, unix.Unmount(".", unix.MNT_DETACH))
	lab.Must(t, os.Chdir("/"))
}

// mountKernel lets the node write only to what belongs to its namespaces.
func mountKernel(t lab.T) {
	mount(t, "proc", "/proc", 0, "")
	mount(t, "sysfs", "/sys", unix.MS_RDONLY, "")
	for _, dir := range []string{"/proc/sys/vm", "/proc/sys/kernel", "/proc/sys/fs"} {
		bind(t, dir, dir)
		makeReadOnly(t, dir)
	}
	for name, value := range kubeletSysctls {
		standIn := filepath.Join("/run", filepath.Base(name))
		lab.Must(t, os.WriteFile(standIn, []byte(value), 0o644))
		bind(t, standIn, filepath.Join("/proc/sys", name))
	}
}

// mountCgroups shows the node's own cgroups as the roots.
func (m machine) mountCgroups(t lab.T) {
	const dir = "/sys/fs/cgroup"
	if m.Cgroups[0].version() == CgroupV2 {
		mount(t, "cgroup2", dir, 0, "")
		return
	}
	mount(t, "tmpfs", dir, 0, "mode=755")
	for _, g := range m.Cgroups {
		name, named := strings.CutPrefix(g.Controllers, "name=")
		options := g.Controllers
		if named {
			options = "none," + options
		}
		mount(t, "cgroup", filepath.Join(dir, name), 0, options)
	}
}
