// Goccl starts and inspects jobs that use the goccl library.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
)

func main() {
	err := newRootCommand().Execute()
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, "goccl:", err)
	if e, ok := errors.AsType[statusError](err); ok {
		os.Exit(e.status)
	}
	os.Exit(1)
}

// A statusError ends the command with an exit status other than 1.
type statusError struct {
	error
	status int
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "goccl",
		Short:         "Start and inspect jobs that use goccl, collective communication for Go",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("goccl {{.Version}}\n")
	root.SetFlagErrorFunc(usageError)
	root.AddCommand(newDoctorCommand())
	root.AddCommand(newRunCommand())
	root.AddCommand(newStatusCommand())
	root.AddCommand(newTopoCommand())
	root.AddCommand(newVersionCommand())
	return root
}

func usageError(cmd *cobra.Command, err error) error {
	return statusError{fmt.Errorf("%w\nSee '%s --help'", err, cmd.CommandPath()), 2}
}
