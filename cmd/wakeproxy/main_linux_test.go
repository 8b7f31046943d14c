package main

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

const demo = "../../examples/demo"

func execute(stdin, line string) (stdout, stderr string, err error) {
	var out, log bytes.Buffer
	cmd := rootCommand()
	cmd.SetArgs(strings.Fields(line))
	cmd.SetIn(strings.NewReader(stdin))
	cmd.SetOut(&out)
	cmd.SetErr(&log)
	err = cmd.Execute()
	return out.String(), log.String(), err
}

func output(t *testing.T, line string) string {
	t.Helper()
	stdout, stderr, err := execute("", line)
	if err != nil || stderr != "" {
		t.Fatalf("%s: %v\n%s", line, err, stderr)
	}
	return stdout
}

func TestRenderIgnoresOrderAndNamesEachService(t *testing.T) {
	services, _ := os.ReadFile(demo + "/services.yaml")
	documents := strings.Split(string(services), "---\n")
	reversed := ""
	for _, d := range documents {
		reversed = d + "---\n" + reversed
	}
	for _, mode := range []string{"nftables", "iptables"} {
		want := output(t, "render --proxy-mode "+mode+" -f "+demo)
		if got, _, err := execute(reversed, "render --proxy-mode "+mode+" -f - -f "+demo+"/node.yaml"); got != want || err != nil {
			t.Errorf("%s: the order of the input changed the rules (%v)", mode, err)
		}
		for line := range strings.Lines(want) {
			if strings.Contains(line, "10.96.0.10") && !strings.Contains(line, "default/web") {
				t.Errorf("%s: this does not name its Service: %s", mode, line)
			}
		}
	}
	var plan struct {
		Services []struct {
			Name  string
			Ports []struct{ ClusterPool []string }
		}
	}
	if err := json.Unmarshal([]byte(output(t, "render -o json -f "+demo)), &plan); err != nil || plan.Services[3].Name != "web" || len(plan.Services[3].Ports[0].ClusterPool) != 3 {
		t.Errorf("%+v, %v", plan, err)
	}
}

// Clients keep their endpoints through an upgrade only while these names stay.
func TestNamesOfStoredAffinity(t *testing.T) {
	for mode, name := range map[string]string{"nftables": "@affinity-67 { ip saddr . numgen random mod 1 offset 1155978751 . numgen random mod 1 offset 1725140818 timeout", "iptables": "--name WAKE-E-v3o7y7tuvf6hlthp "} {
		if !strings.Contains(output(t, "render --proxy-mode "+mode+" -f "+demo), name) {
			t.Errorf("%s no longer has %q", mode, name)
		}
	}
}

func TestExplain(t *testing.T) {
	const want = `ClusterIP 10.96.0.10:80/tcp of default/web:http
  from pod: forwarded, because the traffic policy is Cluster
    10.244.1.10:8080  33.3%  sees the client's address
    10.244.1.11:8080  33.3%  sees the client's address
    10.244.2.10:8080  33.3%  sees the client's address
    10.244.2.11:8080  -      not ready
  from node, outside: forwarded, because the traffic policy is Cluster
    10.244.1.10:8080  33.3%  masqueraded
    10.244.1.11:8080  33.3%  masqueraded
    10.244.2.10:8080  33.3%  masqueraded
    10.244.2.11:8080  -      not ready
`
	if got := output(t, "explain 10.96.0.10:80 --cluster-cidr 10.244.0.0/16 -f "+demo); got != want {
		t.Errorf("got\n%s", got)
	}
	for subject, want := range map[string]string{
		"default/empty":                          "refused, because the port has no usable endpoint",
		"10.96.0.13:80/tcp --from 10.0.0.1":      "from 10.0.0.1 (outside): held",
		"192.168.10.11:30080 --from pod -o json": `"kind": "NodePort"`,
		"10.96.0.10:81":                          "has no such port",
	} {
		if got := output(t, "explain "+subject+" -f "+demo); !strings.Contains(got, want) {
			t.Errorf("%s: got\n%s", subject, got)
		}
	}
}

func TestMistakesAreExplained(t *testing.T) {
	for line, want := range map[string]string{
		"explain web -f " + demo:                          "neither NAMESPACE/SERVICE nor IP:PORT",
		"explain default/none -f " + demo:                 "default/none has no rules",
		"explain 10.96.0.10:80 --from fd00::1 -f " + demo: "another family",
		"render -f nowhere.yaml":                          "nowhere.yaml",
		"render -o yaml":                                  "want text or json",
		"wake":                                            "give one or more Services, or --all",
		"rendre":                                          "unknown command",
	} {
		if _, _, err := execute("", line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", line, err, want)
		}
	}
}

func TestHelpHasExamplesAndPutsACommandsOwnFlagsFirst(t *testing.T) {
	root := rootCommand()
	for _, cmd := range append([]*cobra.Command{root}, root.Commands()...) {
		if cmd.Runnable() && !strings.Contains(cmd.Example, "wakeproxy ") {
			t.Errorf("%s has no example", cmd.Name())
		}
	}
	own, shared, _ := strings.Cut(output(t, "wake --help"), string(connectionFlags))
	if !strings.Contains(own, "--wait") || strings.Contains(own, "--token") || !strings.Contains(shared, "--token") {
		t.Errorf("the help of wake is:\n%s%s", own, shared)
	}
	if got := output(t, "help annotations"); !strings.Contains(got, "wakeproxy.io/together") {
		t.Errorf("the help about annotations is:\n%s", got)
	}
	if got := output(t, "completion bash"); !strings.Contains(got, "__start_wakeproxy") {
		t.Error("there is no completion")
	}
}
