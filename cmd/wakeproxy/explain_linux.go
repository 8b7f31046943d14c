package main

import (
	"fmt"
	"io"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

func explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain NAMESPACE/SERVICE | IP:PORT[/PROTOCOL]",
		Short: "Say where a new connection goes, and why",
		Long: `Explain plans a node's rules as the agent would, from files or from a cluster, and says what becomes
of a new connection: each endpoint's chance, why the others are left out, and who is masqueraded.
Give it the agent's --config, or its --cluster-cidr and --proxy-mode, as the answer depends on them.`,
		Example: `  wakeproxy explain default/web -f examples/demo
  wakeproxy explain 10.96.0.10:80 --from 10.244.1.2 -f examples/demo --cluster-cidr 10.244.0.0/16
  wakeproxy explain 10.96.0.53:53/udp --node worker-1 -o json`,
		Args: cobra.ExactArgs(1),
	}
	in := addInputFlags(cmd)
	output := addFormatFlag(cmd)
	from := cmd.Flags().String("from", "", "the client: an IP `address`, or pod, node or outside; if unset, each of those three")
	complete(cmd, "from", origins...)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		name, address, err := parseSubject(args[0])
		if err != nil {
			return err
		}
		planner, _, err := in.plan(cmd, rules.Families[:])
		if err != nil {
			return err
		}
		clients, err := parseClients(planner, *from)
		if err != nil {
			return err
		}
		answers := []plan.Explanation{}
		if address.IP.IsValid() {
			for _, c := range clients {
				if c.IP.IsValid() && c.IP.Is4() != address.IP.Is4() {
					return fmt.Errorf("--from %s cannot connect to %s, which is of another family", c.IP, address.IP)
				}
				answers = append(answers, planner.ExplainAddress(address, c))
			}
		} else {
			all, problems, err := planner.ExplainService(name, clients)
			if err != nil {
				return err
			}
			for _, p := range problems {
				notice(cmd, p.Message)
			}
			answers = append(answers, all...)
			if len(all) == 0 {
				notice(cmd, fmt.Sprintf("Service %s has no address that this client could connect to", name))
			}
		}
		if *output == jsonFormat {
			return printJSON(cmd.OutOrStdout(), answers)
		}
		return printExplanations(cmd.OutOrStdout(), answers)
	}
	return cmd
}

func parseSubject(text string) (name rules.Name, address rules.Address, err error) {
	first, second, slash := strings.Cut(text, "/")
	at, err := netip.ParseAddrPort(first)
	if err != nil {
		if !slash || first == "" || second == "" || strings.Contains(text, ":") {
			return name, address, fmt.Errorf("%q is neither NAMESPACE/SERVICE nor IP:PORT", text)
		}
		return rules.Name{Namespace: first, Name: second}, address, nil
	}
	for _, p := range rules.Protocols {
		if strings.EqualFold(second, p.String()) || !slash && p == rules.TCP {
			return name, rules.AddressOf(p, at), nil
		}
	}
	return name, address, fmt.Errorf("the protocol is %q; want tcp, udp or sctp", second)
}

var origins = []plan.Origin{plan.FromPod, plan.FromNode, plan.FromOutside}

func parseClients(planner *plan.Planner, from string) (clients []plan.Client, err error) {
	if ip, ok := apiaddr.ParseIP(from); ok {
		return []plan.Client{planner.ClientAt(ip)}, nil
	}
	for _, o := range origins {
		if from == "" || from == string(o) {
			clients = append(clients, plan.Client{Origin: o})
		}
	}
	if len(clients) == 0 {
		return nil, fmt.Errorf("--from is %q; want an IP address, pod, node or outside", from)
	}
	return clients, nil
}

// printExplanations says once what is the same for several clients.
func printExplanations(out io.Writer, answers []plan.Explanation) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for i := 0; i < len(answers); {
		x := answers[i]
		if i == 0 || x.Address != answers[i-1].Address {
			fmt.Fprintln(w, heading(x))
		}
		var clients []string
		for ; i < len(answers); i++ {
			x.From = answers[i].From
			if !reflect.DeepEqual(x, answers[i]) {
				break
			}
			clients = append(clients, describeClient(x.From))
		}
		fmt.Fprintf(w, "  from %s: %s, because %s\n", strings.Join(clients, ", "), x.Outcome, x.Reason)
		for _, e := range x.Endpoints {
			switch {
			case e.LeftOut != "":
				fmt.Fprintf(w, "    %s\t-\t%s\n", e.Endpoint, e.LeftOut)
			case e.Masqueraded:
				fmt.Fprintf(w, "    %s\t%.3g%%\tmasqueraded\n", e.Endpoint, 100*e.Probability)
			default:
				fmt.Fprintf(w, "    %s\t%.3g%%\tsees the client's address\n", e.Endpoint, 100*e.Probability)
			}
		}
		for _, note := range x.Notes {
			fmt.Fprintln(w, "    note:", note)
		}
	}
	return w.Flush()
}

func heading(x plan.Explanation) string {
	words := []string{x.Address.String()}
	if x.Address.IsNodePort() {
		words[0] = fmt.Sprintf("%d/%s over %s", x.Address.Port, x.Address.Protocol, rules.FamilyOf(x.Address.IP))
	}
	if x.Kind != nil {
		words = slices.Insert(words, 0, x.Kind.String())
	}
	if x.Service != (rules.Name{}) {
		words = append(words, "of", naming.Label(x.Service, x.Port))
	}
	return strings.Join(words, " ")
}

func describeClient(c plan.Client) string {
	if c.IP.IsValid() {
		return fmt.Sprintf("%s (%s)", c.IP, c.Origin)
	}
	return string(c.Origin)
}
