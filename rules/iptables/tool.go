package iptables

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	goiptables "github.com/coreos/go-iptables/iptables"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/transaction"
)

// lockWait is how many seconds a command waits for the legacy variant's lock.
const lockWait = 5

// A variant is one of the two implementations of iptables. A host must keep to one.
type variant string

const (
	nft    variant = "nft"
	legacy variant = "legacy"
)

func command(f rules.Family) string { return [...]string{"iptables", "ip6tables"}[f] }

// A tool runs the commands of one variant and family.
type tool struct {
	variant variant
	family  rules.Family
	name    string // such as ip6tables-nft
	// started learns the process ID of each restore before it writes. It may be nil.
	started func(pid int)
	timer   *transaction.Timer
}

// findTool looks for a variant's commands, under their own names and then as the system's default.
func findTool(v variant, f rules.Family) (tool, error) {
	t := tool{variant: v, family: f, name: command(f) + "-" + string(v)}
	if _, err := exec.LookPath(t.name); err != nil && defaultVariant() == v {
		t.name = command(f)
	}
	for _, name := range []string{t.name, t.name + "-save", t.name + "-restore"} {
		if _, err := exec.LookPath(name); err != nil {
			return t, fmt.Errorf("%s is not installed; install the package iptables: %w", name, exec.ErrNotFound)
		}
	}
	return t, nil
}

// defaultVariant returns the variant that plain iptables is, or "" if there is none.
func defaultVariant() variant {
	out, err := exec.Command("iptables", "--version").Output()
	if err != nil {
		return ""
	}
	if bytes.Contains(out, []byte("nf_tables")) {
		return nft
	}
	return legacy
}

// chooseVariant follows kubelet, which leaves a chain as a hint of the variant that the host uses.
func chooseVariant() variant {
	for _, v := range []variant{nft, legacy} {
		for _, f := range rules.Families {
			t, err := findTool(v, f)
			if err != nil || !t.mayHave("mangle") {
				continue
			}
			if client, err := t.client(); err == nil {
				if found, _ := client.ChainExists("mangle", "KUBE-IPTABLES-HINT"); found {
					return v
				}
			}
		}
	}
	return cmp.Or(defaultVariant(), nft)
}

// mayHave reports whether a table can exist. Merely looking into a legacy table creates it.
func (t tool) mayHave(table string) bool {
	if t.variant == nft {
		return true
	}
	names, err := os.ReadFile([...]string{"/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"}[t.family])
	if err != nil {
		return !errors.Is(err, os.ErrNotExist)
	}
	return slices.Contains(strings.Fields(string(names)), table)
}

func (t tool) client() (*goiptables.IPTables, error) {
	protocol := [...]goiptables.Protocol{goiptables.ProtocolIPv4, goiptables.ProtocolIPv6}[t.family]
	return goiptables.New(goiptables.IPFamily(protocol), goiptables.Path(t.name), goiptables.Timeout(lockWait))
}

// checkNATTable checks that there can be a nat table.
func (t tool) checkNATTable() error {
	if t.variant == nft {
		// Without the capability, the listing fails too, and says so.
		if err := t.tryNATChain(); err != nil && !errors.Is(err, syscall.EPERM) {
			return fmt.Errorf("%w: this kernel has no nat chains for %s (the modules nf_tables and nft_chain_nat): %w", rules.ErrUnusable, t.name, err)
		}
	}
	client, err := t.client()
	if err == nil {
		_, err = client.List("nat", "INPUT")
	}
	if failed, ok := errors.AsType[*goiptables.Error](err); ok {
		err = failure(t.name, failed, failed.Error(), nil)
		if !errors.Is(err, errLocked) && !errors.Is(err, rules.ErrUnusable) {
			return fmt.Errorf("%w: this kernel has no nat table for %s: %s", rules.ErrUnusable, t.name, oneLine(failed.Error()))
		}
	}
	return err
}

// tryNATChain is for the nft variant, which lists a built-in chain that the kernel could never make.
func (t tool) tryNATChain() error {
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.TryNATChain(t.family.Netfilter())
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// A listing is the chains of a table, each with its rules.
type listing map[string][]string

var incompatible = regexp.MustCompile(`(?m)^(# |.*: )[Tt]able \S+ (is|contains) incompatible`)

// print runs iptables-save. A table is not printable if it has rules that iptables could not have written.
func (t tool) print(ctx context.Context, table string, options ...string) (text string, printable bool, err error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, t.name+"-save", append(options, "-t", table)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	// It says that in place of the rules, and succeeds.
	if incompatible.Match(out) || incompatible.Match(stderr.Bytes()) {
		return "", false, nil
	}
	if err != nil {
		return "", false, failure(cmd.Args[0], err, stderr.String(), nil)
	}
	return string(out), true, nil
}

// printTimeout is for the nft variant, which begins its listing again whenever anyone commits. Syncs wait for it.
const printTimeout = 5 * time.Second

// save reads a table in full if it can, and otherwise in outline.
func (t tool) save(ctx context.Context, table string) (snapshot, error) {
	chains := listing{}
	if !t.mayHave(table) {
		return snapshot{chains: chains}, nil
	}
	printing := ctx
	if t.variant == nft {
		var cancel context.CancelFunc
		printing, cancel = context.WithTimeout(ctx, printTimeout)
		defer cancel()
	}
	out, printable, err := t.print(printing, table)
	timedOut := printing.Err() != nil && ctx.Err() == nil
	if err != nil && !timedOut {
		return snapshot{}, err
	}
	if !printable {
		return t.outline(table)
	}
	for text := range strings.Lines(out) {
		text = strings.TrimSpace(text)
		if declared, ok := strings.CutPrefix(text, ":"); ok {
			name, _, _ := strings.Cut(declared, " ")
			chains[name] = []string{}
		} else if appended, ok := strings.CutPrefix(text, "-A "); ok {
			name, body, _ := strings.Cut(appended, " ")
			chains[name] = append(chains[name], body)
		}
	}
	return snapshot{chains: chains}, nil
}

// restore commits an edit to one table, or nothing.
func (t tool) restore(ctx context.Context, table string, e edit, commands ...string) error {
	if e.empty() && len(commands) == 0 {
		return nil
	}
	var input, stderr bytes.Buffer
	e.render(&input, table, commands)
	cmd := exec.CommandContext(ctx, t.name+"-restore", "--noflush", "--wait", strconv.Itoa(lockWait))
	cmd.Stderr = &stderr
	// An orphan could otherwise commit old rules over those of the agent that follows.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	defer t.timer.Done(time.Now())
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("running %s-restore: %w", t.name, err)
	}
	if t.started != nil {
		t.started(cmd.Process.Pid)
	}
	// If the command stops reading, its exit status says why.
	_, _ = stdin.Write(input.Bytes())
	_ = stdin.Close()
	if err := cmd.Wait(); err != nil {
		return failure(cmd.Args[0], err, stderr.String(), input.Bytes())
	}
	return nil
}

var lineNumber = regexp.MustCompile(`line:? (\d+)`)

var errNoSupport = errors.New("the kernel lacks this variant of iptables")

var errLocked = fmt.Errorf("another program has held the xtables lock for over %d s", lockWait)

// fromModprobe matches what modprobe prints when iptables runs it. Its lack of a permission is not ours.
var fromModprobe = regexp.MustCompile(`modprobe: .*`)

func failure(name string, err error, stderr string, input []byte) error {
	message := oneLine(stderr)
	own := fromModprobe.ReplaceAllString(stderr, "")
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return err
	case strings.Contains(message, "xtables lock"):
		return fmt.Errorf("%s: %w", name, errLocked)
	case strings.Contains(message, "Protocol not supported") || strings.Contains(message, "generation id: Invalid argument"):
		return fmt.Errorf("%s: %w: %s", name, errNoSupport, message)
	case strings.Contains(own, "Permission denied") || strings.Contains(own, "Operation not permitted"):
		return fmt.Errorf("%w: %s needs the capability CAP_NET_ADMIN, and the legacy variant CAP_NET_RAW too: %s", rules.ErrUnusable, name, message)
	}
	if m := lineNumber.FindStringSubmatch(message); m != nil {
		lines := bytes.Split(input, []byte("\n"))
		if n, _ := strconv.Atoi(m[1]); 1 <= n && n <= len(lines) {
			return fmt.Errorf("%s rejected %q: %s", name, lines[n-1], message)
		}
	}
	return fmt.Errorf("%s: %w: %s", name, err, message)
}

// targetOf returns the chain or action that a saved rule leads to.
func targetOf(rule string) string {
	words := strings.Fields(rule)
	for i := len(words) - 2; i >= 0; i-- {
		if words[i] == "-j" || words[i] == "-g" {
			return words[i+1]
		}
	}
	return ""
}
