// Command cluster is make cluster: real nodes with wakeproxy and the example on them, and a shell.
// Leaving the shell removes everything.
package main

import (
	"fmt"
	"os"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

// startUp is the shell's. Jobs that it has put in the background end with it.
const startUp = `
PS1='cluster\$ '
unset HISTFILE
trap 'kill $(jobs -p) 2>/dev/null' EXIT
source <(kubectl completion bash)
`

const welcome = `
The example, hello, sleeps after a minute without use. Try these:

  wakeproxy status                                   # who sleeps, and why the others do not
  wakeproxy idle hello                               # do not wait for the minute
  kubectl get pods                                   # its pod has gone
  kubectl exec client -- curl -sS hello              # this waits for a new pod, and is answered
  kubectl events --for service/hello

Type exit to remove everything.
`

func main() {
	nodes.BootIfAsked()
	lab.Run(run, nodes.Prepare)
}

func run(t *lab.Script) {
	fmt.Println("Starting a control plane and two nodes, in private namespaces.")
	c := nodes.New(t)
	fmt.Println("Building wakeproxy's image, and installing it.")
	operator := c.NewOperator(t)
	operator.Follow(t, "docs/installing.md", "Deploy")
	operator.Run(t, "kubectl run client --image=pause:lab --labels=app=client")
	c.AwaitRollout(t, "kube-system", "deployment/coredns")
	c.AwaitPods(t, "default", "app=client", 1)
	operator.Follow(t, "docs/installing.md", "Try it")

	fmt.Print(welcome)
	script := lab.Scratch("bashrc")
	lab.Must(t, os.WriteFile(script, []byte(startUp), 0o644))
	shell := c.Outside.Start(t, lab.Command{Args: []string{"bash", "--rcfile", script, "-i"}, Dir: operator.Dir, Env: operator.Env, Terminal: true})
	<-shell.Done()
	fmt.Println("Removing the cluster.")
}
