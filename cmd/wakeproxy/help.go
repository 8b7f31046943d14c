package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A flagSection is a heading in --help and in the manual. Several commands can have the same one.
type flagSection string

const (
	ownFlags        flagSection = "Flags"
	ruleFlags       flagSection = "Flags that decide the rules"
	agentFlags      flagSection = "Flags of the running agent"
	scalingFlags    flagSection = "The controller's flags, which check, wake and leave must be given too"
	connectionFlags flagSection = "Flags for reaching the cluster, as in kubectl"
)

var flagSections = []flagSection{ownFlags, ruleFlags, agentFlags, scalingFlags, connectionFlags}

const sectionKey = "section"

// addTo gives a command the flags that add defines, under this heading.
func (s flagSection) addTo(cmd *cobra.Command, add func(*pflag.FlagSet)) {
	fs := &pflag.FlagSet{}
	add(fs)
	fs.VisitAll(func(f *pflag.Flag) { _ = fs.SetAnnotation(f.Name, sectionKey, []string{string(s)}) }) // the flag exists
	cmd.Flags().AddFlagSet(fs)
}

// of returns the flags that a command shows under this heading.
func (s flagSection) of(cmd *cobra.Command) *pflag.FlagSet {
	fs := &pflag.FlagSet{SortFlags: true}
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		section := ownFlags
		if named := f.Annotations[sectionKey]; named != nil {
			section = flagSection(named[0])
		}
		if section == s && !f.Hidden {
			fs.AddFlag(f)
		}
	})
	return fs
}

// printUsage differs from cobra's own by the sections, without which kubectl's flags would bury a command's own.
func printUsage(cmd *cobra.Command) error {
	var text strings.Builder
	section := func(heading, body string) {
		if body != "" {
			fmt.Fprintf(&text, "\n%s:\n%s\n", heading, strings.TrimRight(body, "\n"))
		}
	}
	usage, commands := "  "+cmd.UseLine(), ""
	if cmd.HasAvailableSubCommands() {
		usage += "\n  " + cmd.CommandPath() + " [command]"
	}
	for _, c := range cmd.Commands() {
		if c.IsAvailableCommand() || c.IsAdditionalHelpTopicCommand() || c.Name() == "help" {
			commands += fmt.Sprintf("  %-12s %s\n", c.Name(), c.Short)
		}
	}
	section("Usage", usage)
	section("Examples", cmd.Example)
	section("Commands", commands)
	for _, s := range flagSections {
		section(string(s), s.of(cmd).FlagUsages())
	}
	_, err := fmt.Fprint(cmd.OutOrStderr(), strings.TrimPrefix(text.String(), "\n"))
	return err
}

// annotationsHelp is a topic of the help, and runs nothing.
func annotationsHelp() *cobra.Command {
	cmd := &cobra.Command{Use: "annotations", Short: "List the annotations that you can set"}
	cmd.SetHelpFunc(printAnnotations)
	return cmd
}

func printAnnotations(cmd *cobra.Command, _ []string) {
	var text strings.Builder
	for _, topic := range annotation.Topics() {
		fmt.Fprintf(&text, "%s:\n\n", topic.Title)
		for _, c := range topic.Cards {
			fmt.Fprintf(&text, "  %s\n    %s\n    Goes on: %s\n    Default: %s\n    Example: %s\n\n", c.Key, c.Does, placesOf(c), c.Default, c.Example)
		}
	}
	fmt.Fprint(cmd.OutOrStdout(), strings.ReplaceAll(text.String(), "`", ""))
}

func placesOf(card annotation.Card) string {
	var places []string
	for _, place := range card.Places() {
		places = append(places, string(place))
	}
	return strings.Join(places, ", ")
}
