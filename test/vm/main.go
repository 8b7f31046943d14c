// Command vm boots Debian's kernel under QEMU, and runs there the tests of test/e2e that need what the machine's own
// kernel may lack. The virtual machine has no network and no disk.
package main

import (
	_ "embed"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/hack/image/builder"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var (
	withoutSCTP = flag.String("run", "^TestScenarios|^TestASourceHash|^Test(ARestartWithNothing|RoundRobin|ServiceMetrics|ResetConnections|HeldPacketsKeep)/^nftables"+
		"|^Test(AWaitingClientIsConnected|AWaitingConnection|ADeniedClient|APodThatRefuses|ARequestWhoseClient)",
		"the tests to run first, as for go test; empty runs none")
	withSCTP    = flag.String("run-with-sctp", "^TestVM", "the tests to run once the kernel has SCTP")
	accelerator = flag.String("accel", "tcg", "QEMU's accelerator; kvm is far faster, but inside some virtual machines stops the guest for good")
)

//go:embed init.sh
var initScript []byte

const longestRun = 3 * time.Hour

func main() {
	flag.Parse()
	lab.Run(boot, pack)
}

// pack makes the machine's whole file system, as an initramfs.
func pack(t lab.T) {
	lab.Need(t, "qemu-system-x86_64", "mmdebstrap", "depmod", "cpio")
	system, err := builder.Debian(filepath.Join(lab.Root(), ".tools", "images"), "amd64",
		"linux-image-cloud-amd64", "kmod", "mount", "iproute2", "nftables", "iptables", "conntrack", "ipset", "ipvsadm")
	lab.Must(t, err)
	root := lab.Scratch("root")
	bin := filepath.Join(root, "lab", "bin")
	lab.Must(t, os.MkdirAll(bin, 0o755))
	lab.RunOutside(t, root, "tar", "--extract", "--file", system)
	lab.Must(t, os.WriteFile(filepath.Join(root, "init"), initScript, 0o755))
	lab.RunOutside(t, root, "depmod", "--basedir", root, strings.TrimPrefix(filepath.Base(kernel(t)), "vmlinuz-"))

	lab.RunOutside(t, lab.Root(), "go", "test", "-c", "-o", filepath.Join(bin, "e2e.test"), "./test/e2e")
	lab.RunOutside(t, lab.Root(), "cp", "--recursive", "deploy", filepath.Dir(bin))
	for _, name := range []string{lab.Wakeproxy(), "etcd", "kube-apiserver", "kube-proxy", "kubectl"} {
		program, err := exec.LookPath(name)
		lab.Must(t, err)
		lab.RunOutside(t, bin, "cp", "--dereference", program, ".")
	}
	lab.RunOutside(t, root, "sh", "-c", `find . | cpio --create --format=newc --owner=0:0 --quiet >"$0"`, lab.Scratch("initramfs"))
}

func kernel(t lab.T) string {
	found, err := filepath.Glob(lab.Scratch("root/boot/vmlinuz-*"))
	lab.Must(t, err)
	lab.Must(t, lab.Equal("the number of kernels", len(found), 1))
	return found[0]
}

// boot gives the machine one CPU. With two, QEMU 7.2's emulation can leave both stuck in the kernel.
func boot(s *lab.Script) {
	console := lab.Scratch("console")
	lab.Self().Exec(s, lab.Command{Terminal: true, Timeout: longestRun, Args: []string{
		"qemu-system-x86_64", "-machine", "accel=" + *accelerator, "-cpu", "max", "-smp", "1", "-m", "6G",
		"-nodefaults", "-nic", "none", "-display", "none", "-no-reboot",
		"-chardev", "stdio,id=console,logfile=" + console, "-serial", "chardev:console",
		"-kernel", kernel(s), "-initrd", lab.Scratch("initramfs"),
		"-append", fmt.Sprintf("console=ttyS0 quiet panic=-1 mitigations=off without_sctp=%s with_sctp=%s", *withoutSCTP, *withSCTP),
	}})
	if !strings.Contains(lab.Self().Read(s, console), "the tests ended with status 0") {
		s.Fatalf("FAIL: not every test passed")
	}
}
