package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/goccl/goccl/internal/launch"
)

const runHelp = `Start N copies of PROGRAM on this host as the ranks of one job.

Each gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE and a fresh secret,
which comm.Init reads. No network port is needed. Rank 0 reads standard input;
all ranks write to standard output and standard error.

Signals are passed on to the ranks and their children; a second Ctrl-C kills
them. When a rank fails, the others have 1 second to report, then get SIGTERM,
and 3 seconds later SIGKILL. If goccl itself is killed, so are the ranks.

The exit status is that of the first rank to fail, or 128 plus the number of
the signal that ended it; 127 if PROGRAM is not found, 126 if it cannot be run.

For a program that goes on without a lost rank, --max-failures lets so many
ranks fail. They are named, and neither end the job nor set the exit status.`

func newRunCommand() *cobra.Command {
	var n, maxFailures int
	cmd := &cobra.Command{
		Use:   "run -n N [--] PROGRAM [ARG...]",
		Short: "Start the ranks of a job on this host",
		Long:  runHelp,
		Example: `  goccl run -n 4 -- ./train --epochs 10
  NCCL_DEBUG=INFO goccl run -n 2 -- go run ./bench/allreduce_perf -b 8 -e 1M -f 2`,
		DisableFlagsInUseLine: true,
		ValidArgsFunction:     completeFiles,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usageError(cmd, errors.New("name a program to run"))
			}
			if n < 1 {
				return usageError(cmd, errors.New("give the number of ranks, 1 or more, with -n before the program"))
			}
			return withRankStatus(launch.Run(cmd.Context(), launch.Spec{
				N: n, Path: args[0], Args: args[1:], MaxFailures: maxFailures,
				Stdin: cmd.InOrStdin(), Stdout: cmd.OutOrStdout(), Stderr: cmd.ErrOrStderr(),
			}))
		},
	}
	cmd.Flags().IntVarP(&n, "ranks", "n", 0, "start `N` ranks")
	cmd.Flags().IntVar(&maxFailures, "max-failures", 0, "let `K` ranks fail without ending the job")
	cmd.Flags().SetInterspersed(false) // flags after PROGRAM are its own
	return cmd
}

func withRankStatus(err error) error {
	if exit, ok := errors.AsType[*launch.ExitError](err); ok {
		return statusError{err, exit.Code}
	}
	if status, failed := launch.StartFailed(err); failed {
		return statusError{err, status}
	}
	return err
}
