package main

import (
	"archive/tar"
	"bytes"
	"crypto/x509"
	"debug/elf"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/wakeproxy/wakeproxy/hack/image/builder"
)

const cache = "../../.tools/images"

var account = &authn.Basic{Username: "operator", Password: "secret"}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// compile returns an empty program, which spares the minutes that wakeproxy takes for each
// architecture. The tests on real nodes run the image with the real one.
func compile(t *testing.T, arch string) string {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte("package main\nfunc main() {}\n"), 0o644))
	cmd := exec.Command("go", "build", "-o", "program", "main.go")
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH="+arch)
	cmd.Stderr = os.Stderr
	must(t, cmd.Run())
	return filepath.Join(dir, "program")
}

// startRegistry returns the address of a registry that wants a password, as real ones do.
func startRegistry(t *testing.T) string {
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != account.Username || password != account.Password {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			http.Error(w, "log in first", http.StatusUnauthorized)
			return
		}
		store.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// logIn does what docker login does.
func logIn(t *testing.T, address, password string) {
	dir := t.TempDir()
	secret := base64.StdEncoding.EncodeToString([]byte(account.Username + ":" + password))
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), fmt.Appendf(nil, `{"auths":{%q:{"auth":%q}}}`, address, secret), 0o600))
	t.Setenv("DOCKER_CONFIG", dir)
}

type file struct {
	*tar.Header
	content []byte
}

// A tree is the files of an image, by absolute path.
type tree map[string]file

func unpack(t *testing.T, from v1.Image) tree {
	files := tree{}
	stream := mutate.Extract(from)
	defer stream.Close()
	for r := tar.NewReader(stream); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		must(t, err)
		content, err := io.ReadAll(r)
		must(t, err)
		files[path.Join("/", header.Name)] = file{header, content}
	}
}

// read follows a link in the last part of a path.
func (files tree) read(t *testing.T, name string) []byte {
	t.Helper()
	f, found := files[name]
	if !found {
		t.Fatalf("the image lacks %s", name)
	}
	if f.Typeflag == tar.TypeSymlink {
		return files.read(t, path.Join(path.Dir(name), f.Linkname))
	}
	return f.content
}

// holdAgainstDockerfile checks an image against each instruction of the Dockerfile's last stage. An
// instruction that it does not know fails, so that neither can change alone.
func holdAgainstDockerfile(t *testing.T, files tree, config v1.Config, binary string) {
	text, err := os.ReadFile("../../Dockerfile")
	must(t, err)
	checks := map[string]func(found []string) bool{
		`FROM debian:(\w+)-slim`: func(found []string) bool {
			return bytes.Contains(files.read(t, "/etc/os-release"), []byte("VERSION_CODENAME="+found[1]+"\n"))
		},
		`RUN apt-get update && apt-get install -y --no-install-recommends ([\w .+-]+) && rm -rf /var/lib/apt/lists/\*`: func(found []string) bool {
			packages := strings.Fields(found[1])
			missing := slices.ContainsFunc(packages, func(p string) bool {
				return !bytes.Contains(files.read(t, "/var/lib/dpkg/status"), []byte("Package: "+p+"\n"))
			})
			return !missing && slices.Equal(packages, builder.Packages)
		},
		`COPY --from=build /src/bin/wakeproxy (\S+)`: func(found []string) bool {
			want, err := os.ReadFile(binary)
			must(t, err)
			return bytes.Equal(files.read(t, found[1]), want) && files[found[1]].Mode == 0o755
		},
		`RUN ln -s (\S+) (\S+)`: func(found []string) bool {
			link, there := files[found[2]]
			return there && link.Linkname == found[1]
		},
		`ENTRYPOINT (.*)`: func(found []string) bool {
			var want []string
			must(t, json.Unmarshal([]byte(found[1]), &want))
			return slices.Equal(config.Entrypoint, want)
		},
	}
	for line := range strings.Lines(string(text[bytes.LastIndex(text, []byte("\nFROM ")):])) {
		line = strings.TrimSpace(line)
		held := line == "" || line[0] == '#'
		for pattern, check := range checks {
			if found := regexp.MustCompile("^" + pattern + "$").FindStringSubmatch(line); found != nil {
				held = check(found)
				delete(checks, pattern)
			}
		}
		if !held {
			t.Errorf("the image does not match the Dockerfile's %s", line)
		}
	}
	for pattern := range checks {
		t.Errorf("the Dockerfile has nothing like %s", pattern)
	}
}

func TestImagesAreTheDockerfilesAndCanBePushed(t *testing.T) {
	if _, err := exec.LookPath("mmdebstrap"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("SKIPPED: mmdebstrap is not installed; make tools installs it, as root")
	}
	address := startRegistry(t)
	o := options{out: t.TempDir(), cache: cache, push: address + "/tools/wakeproxy:v1"}
	o.binaries = []string{compile(t, "amd64"), compile(t, "arm64")}
	logIn(t, address, account.Password)
	must(t, build(o, io.Discard))

	tag, err := name.NewTag(o.push)
	must(t, err)
	for i, arch := range []string{"amd64", "arm64"} {
		pulled, err := remote.Image(tag, remote.WithAuth(account), remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch}))
		must(t, err)
		saved, err := tarball.ImageFromPath(filepath.Join(o.out, "wakeproxy-image-"+arch+".tar"), &tag)
		must(t, err)
		pulledID, err := pulled.ConfigName()
		must(t, err)
		savedID, err := saved.ConfigName()
		must(t, err)
		if pulledID != savedID {
			t.Errorf("%s: the tarball has image %s, and the registry %s", arch, savedID, pulledID)
		}

		config, err := pulled.ConfigFile()
		must(t, err)
		files := unpack(t, pulled)
		holdAgainstDockerfile(t, files, config.Config, o.binaries[i])
		for _, program := range []string{"/usr/bin/sh", "/usr/bin/sleep", "/usr/sbin/iptables", "/usr/sbin/ip6tables-restore", "/usr/sbin/iptables-legacy-save"} {
			header, err := elf.NewFile(bytes.NewReader(files.read(t, program)))
			must(t, err)
			if want := []elf.Machine{elf.EM_X86_64, elf.EM_AARCH64}[i]; header.Machine != want {
				t.Errorf("%s: %s is for %s", arch, program, header.Machine)
			}
		}
		if !x509.NewCertPool().AppendCertsFromPEM(files.read(t, "/etc/ssl/certs/ca-certificates.crt")) {
			t.Errorf("%s: there are no CA certificates", arch)
		}
		for _, private := range []string{"/etc/hostname", "/etc/resolv.conf"} {
			if _, found := files[private]; found {
				t.Errorf("%s: the image has the building machine's %s", arch, private)
			}
		}
	}

	logIn(t, address, "wrong")
	o.binaries = o.binaries[:1]
	if err := build(o, io.Discard); err == nil || !strings.Contains(err.Error(), "pushing "+o.push) {
		t.Errorf("with a wrong password: %v", err)
	}
}

func TestMistakesAreExplained(t *testing.T) {
	for want, o := range map[string]options{
		"give a wakeproxy binary": {},
		"want REGISTRY/NAME:TAG":  {push: "Not A Name", binaries: []string{"unread"}},
		"main.go":                 {binaries: []string{"main.go"}},
	} {
		o.out = t.TempDir()
		if err := build(o, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
