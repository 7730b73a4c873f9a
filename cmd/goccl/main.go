// Goccl starts and inspects jobs that use the goccl library.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
)

func main() {
	err := execute(newRootCommand())
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, "goccl:", err)
	if e, ok := errors.AsType[statusError](err); ok {
		os.Exit(e.status)
	}
	os.Exit(1)
}

// execute takes whatever stops a command from starting for a mistake in its use.
func execute(root *cobra.Command) error {
	started := false
	root.PersistentPreRun = func(*cobra.Command, []string) { started = true }
	cmd, err := root.ExecuteC()
	if err != nil && !started {
		return usageError(cmd, err)
	}
	return err
}

// A statusError ends the command with an exit status other than 1.
type statusError struct {
	error
	status int
}

const rootHelp = `goccl is collective communication for Go. This command starts and inspects jobs.

Programs use the library, which 'go doc github.com/goccl/goccl/comm' describes.
Jobs take their settings from the environment: NCCL_DEBUG=INFO shows each link.

The exit status is 0 on success, 2 for a mistake in the command line, and
otherwise 1, unless a command's help says more.`

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "goccl",
		Short:         "Start and inspect jobs that use goccl, collective communication for Go",
		Long:          rootHelp,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("goccl {{.Version}}\n")
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	root.AddCommand(newDoctorCommand())
	root.AddCommand(newRunCommand())
	root.AddCommand(newStatusCommand())
	root.AddCommand(newTopoCommand())
	root.AddCommand(newVersionCommand())
	refuseUnknownTopics(root)
	return root
}

// refuseUnknownTopics keeps cobra's own commands from answering a wrong word with success.
func refuseUnknownTopics(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "help":
			cmd.Args = func(_ *cobra.Command, topic []string) error {
				_, _, err := root.Find(topic)
				return err
			}
		case "completion":
			cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		}
	}
}

func completeFiles(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
	return nil, cobra.ShellCompDirectiveDefault
}

func usageError(cmd *cobra.Command, err error) error {
	return statusError{fmt.Errorf("%s\nSee '%s --help'", strings.TrimSpace(err.Error()), cmd.CommandPath()), 2}
}
