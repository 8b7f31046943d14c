package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A durationFlag takes the same values as an annotation, such as 2d.
type durationFlag struct{ time.Duration }

func addDurationFlag(cmd *cobra.Command, name string, byDefault time.Duration, usage string) *time.Duration {
	f := &durationFlag{byDefault}
	cmd.Flags().Var(f, name, usage)
	return &f.Duration
}

func (f *durationFlag) Set(value string) (err error) {
	f.Duration, err = annotation.ParseDuration(value)
	return err
}

func (*durationFlag) Type() string { return "duration" }
