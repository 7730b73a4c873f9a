package main

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/goccl/goccl/internal/doctor"
)

const doctorHelp = `Say what goccl will use on this host and why, and what is wrong, with remedies.

It checks the settings, the network, RDMA ports and GIDs, locked memory, each GPU,
P2P between all GPUs with real transfers, GPUDirect RDMA, PCIe links, ACS, the
IOMMU and CPU quotas. It changes nothing. Only root can read the state of ACS.

Started as every rank of a job, it checks all its hosts, times the links between
its ranks and names the slow ones. Rank 0 reports.

The exit status is 1 if there is a fault. Warnings and notes leave it 0.`

func newDoctorCommand() *cobra.Command {
	var asJSON bool
	var patience time.Duration
	cmd := &cobra.Command{
		Use:   "doctor [--json] [--timeout D]",
		Short: "Find what is wrong with a host or a job's links, and how to mend it",
		Long:  doctorHelp,
		Example: `  goccl doctor
  goccl run -n 8 -- goccl doctor
  srun -N 4 --ntasks-per-node 8 goccl doctor --json`,
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usageError(cmd, fmt.Errorf("unexpected argument %q", args[0]))
			}
			if patience <= 0 {
				return usageError(cmd, errors.New("--timeout must be above 0"))
			}
			report, err := doctor.ThisHost(detectMachine).Run(cmd.Context(), patience)
			switch {
			case report == nil:
				return err
			case asJSON:
				err = writeJSON(cmd.OutOrStdout(), report)
			default:
				_, err = io.WriteString(cmd.OutOrStdout(), report.Text())
			}
			if err == nil && report.Faults > 0 {
				err = errors.New("doctor found " + doctor.Count(report.Faults, "fault"))
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cmd.Flags().DurationVar(&patience, "timeout", 2*time.Minute, "give up on the other ranks, the GPUs or a link after this `duration`")
	return cmd
}
