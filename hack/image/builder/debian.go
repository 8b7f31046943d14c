package builder

import (
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// DebianRelease is the release that every image is based on.
const DebianRelease = "bookworm"

// mergeUsr makes /bin and its kin the links that a Debian system has, before anything is unpacked.
const mergeUsr = `for d in bin sbin lib lib64; do mkdir -p "$1/usr/$d" && ln -s "usr/$d" "$1/$d"; done`

//go:embed configure.sh
var configure string

// Debian returns the path of a tar file with Debian's essential packages, some more, and all that
// they depend on. It downloads them unless dir has the file already. It runs none of their
// programs, so it needs neither root nor an emulator.
func Debian(dir, arch string, packages ...string) (string, error) {
	options := []string{
		"--quiet", "--mode=chrootless", "--variant=extract", "--architectures=" + arch,
		"--include=?essential", "--include=mawk," + strings.Join(packages, ","),
		"--setup-hook=" + mergeUsr, "--extract-hook=" + configure, DebianRelease,
	}
	recipe := sha256.Sum256([]byte(strings.Join(options, "\n")))
	layer := filepath.Join(dir, fmt.Sprintf("debian-%s-%x.tar", arch, recipe[:6]))
	if _, err := os.Stat(layer); err == nil {
		return layer, nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	work, err := os.MkdirTemp(dir, "work")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	root := filepath.Join(work, "root")
	if err := run("mmdebstrap", append(options, root)...); err != nil {
		return "", fmt.Errorf("fetching Debian's packages for %s: %w", arch, err)
	}
	// The file appears whole or not at all.
	unfinished := filepath.Join(work, "layer.tar")
	err = run("tar", "--create", "--file", unfinished, "--directory", root, "--exclude=./dev/*",
		"--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", ".")
	if err != nil {
		return "", err
	}
	return layer, os.Rename(unfinished, layer)
}

func run(program string, args ...string) error {
	output, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, output)
	}
	return nil
}
