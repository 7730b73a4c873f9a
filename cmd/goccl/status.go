package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/jobid"
	"github.com/goccl/goccl/internal/launch"
)

const statusHelp = `Ask running jobs where each rank is, who is behind and what the last calls were.

Run it on any host of the job, as the job's user. It finds your jobs there and
takes the secret from their processes. With a PID, of a rank or of the launcher,
it shows only that job. Every rank is asked directly, so the answer does not
depend on rank 0, and names ranks that are dead or frozen. It changes nothing.
Ranks keep their numbers from Init: "3 as 1" is rank 1 after a Split or Shrink.

From another host, or as another user, give the secret: with --id-file, or as
GOCCL_TOKEN or ~/.goccl/key together with the launcher's --job-id, if it has one.
From another host also give any rank's --address, which NCCL_DEBUG=INFO logs.

The exit status is 0 if a job was found, whatever its health.`

type statusFlags struct {
	pid             int
	address, idFile string
	jobID           []string
	timeout         time.Duration
	json            bool
}

func newStatusCommand() *cobra.Command {
	var flags statusFlags
	cmd := &cobra.Command{
		Use:   "status [PID] [flags]",
		Short: "Show where each rank of a running job is, and who is behind",
		Long:  statusHelp,
		Example: `  goccl status
  goccl status --json 4711
  srun --jobid 1234 --overlap -N1 -n1 goccl status
  goccl status --address node3:20000 --job-id SLURM_JOB_ID=1234,SLURM_STEP_ID=0`,
		ValidArgsFunction: completeJobs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := flags.check(cmd, args); err != nil {
				return usageError(cmd, err)
			}
			return flags.run(cmd)
		},
	}
	cmd.Flags().StringVar(&flags.address, "address", "", "ask the rank at `host:port` for the way to the others")
	cmd.Flags().StringVar(&flags.idFile, "id-file", "", "read the job's ID from this `file`, or - for standard input")
	cmd.Flags().StringSliceVar(&flags.jobID, "job-id", nil, "the launcher's job id, as `NAME=value,...`")
	cmd.Flags().DurationVar(&flags.timeout, "timeout", 2*time.Second, "how long a rank may take to answer")
	cmd.Flags().BoolVar(&flags.json, "json", false, "print JSON, with every rank and its counters")
	_ = cmd.RegisterFlagCompletionFunc("id-file", completeFiles) // the flag exists
	return cmd
}

func (f *statusFlags) hasSecret() bool { return f.address != "" || f.idFile != "" || len(f.jobID) > 0 }

func (f *statusFlags) check(cmd *cobra.Command, args []string) (err error) {
	for _, name := range []string{"address", "id-file"} {
		if flag := cmd.Flags().Lookup(name); flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	switch {
	case len(args) > 1:
		return fmt.Errorf("unexpected argument %q: give one process id", args[1])
	case len(args) == 1 && f.hasSecret():
		return errors.New("a process id needs no --address, --id-file or --job-id")
	case f.idFile != "" && len(f.jobID) > 0:
		return errors.New("give --id-file or --job-id, not both")
	case f.timeout <= 0 || f.timeout > time.Hour:
		return fmt.Errorf("--timeout must be above 0 and at most 1h, not %v", f.timeout)
	case f.address != "":
		if _, _, err := net.SplitHostPort(f.address); err != nil {
			return fmt.Errorf("--address wants host:port: %w", err)
		}
	case len(args) == 1:
		if f.pid, err = strconv.Atoi(args[0]); err != nil || f.pid < 1 {
			return errors.New("the argument must be a process id; an address goes after --address, and an ID into --id-file")
		}
	}
	return nil
}

func (f *statusFlags) run(cmd *cobra.Command) error {
	leads, err := f.leads(cmd.InOrStdin())
	if err != nil {
		return err
	}
	jobs, err := surveyAll(cmd.Context(), leads)
	if err != nil {
		return err
	}
	if !f.json {
		return writeJobs(cmd.OutOrStdout(), jobs)
	}
	return writeJSON(cmd.OutOrStdout(), struct {
		Jobs []*jobStatus `json:"jobs"`
	}{jobs})
}

func (f *statusFlags) leads(stdin io.Reader) ([]*lead, error) {
	if !f.hasSecret() {
		leads, err := leadsOfProcesses(f.pid, f.timeout)
		// A token may be all that we share with the job, as in a sidecar container.
		if !errors.Is(err, errNoJob) || os.Getenv("GOCCL_TOKEN") == "" {
			return leads, err
		}
	}
	secret, err := f.secret(stdin)
	if err != nil {
		return nil, err
	}
	l, err := leadOfSecret(secret, f.address, f.timeout)
	return []*lead{l}, err
}

func (f *statusFlags) secret(in io.Reader) ([]byte, error) {
	if f.idFile == "" {
		cfg, err := config.Load()
		if err != nil {
			return nil, err
		}
		return launch.SecretOf(cfg, f.jobID)
	}
	if f.idFile != "-" {
		file, err := os.Open(f.idFile)
		if _, notID := jobid.Parse([]byte(f.idFile)); err != nil && notID == nil {
			return nil, errors.New("--id-file wants a file that holds the ID: other users can read a command line")
		} else if err != nil {
			return nil, fmt.Errorf("--id-file: %w", err)
		}
		defer file.Close()
		in = file
	}
	text, err := io.ReadAll(io.LimitReader(in, 2*jobid.MaxLen))
	var id jobid.Parts
	if err == nil {
		id, err = jobid.Parse(text)
	}
	if err != nil {
		return nil, fmt.Errorf("--id-file: %w", err)
	}
	return id.Secret[:], nil
}

// completeJobs offers one process of each job.
func completeJobs(_ *cobra.Command, args []string, _ string) (pids []cobra.Completion, _ cobra.ShellCompDirective) {
	if len(args) == 0 {
		leads, _ := leadsOfProcesses(0, 0)
		for _, l := range leads {
			first := l.processes[l.places[0].GetName()]
			pids = append(pids, cobra.CompletionWithDesc(strconv.Itoa(first.PID), first.Program))
		}
	}
	return pids, cobra.ShellCompDirectiveNoFileComp
}
