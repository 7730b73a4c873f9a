//go:build slow

package comm_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/internal/netlab"
)

// wantRanks waits for a launcher that should have put a rank on each of the listed hosts.
func wantRanks(p *process, hosts ...int) {
	p.t.Helper()
	var lines []string
	for rank, host := range hosts {
		lines = append(lines, fmt.Sprintf("rank %d of %d is right on host%d", rank, len(hosts), host))
	}
	p.ends(true, lines...)
}

// launcherFrom returns the program that a variable names, and an environment for it
// in which all hosts share a home directory, and so a key.
func launcherFrom(t *testing.T, variable string) (path, env string) {
	if path = os.Getenv(variable); path == "" {
		t.Skipf("%s names no launcher", variable)
	}
	return path, fmt.Sprintf("HOME=%s PATH=%s:/usr/bin:/usr/sbin:/bin:/sbin ", t.TempDir(), filepath.Dir(path))
}

func TestUnderOpenMPI(t *testing.T) {
	mpirun, env := launcherFrom(t, "GOCCL_TEST_OPENMPI")
	l := newLab(t, 2)
	run := func(args string) *process {
		argv := append([]string{mpirun, "--allow-run-as-root", "--bind-to", "none", "--prtemca", "plm_ssh_agent", netlab.Shell}, strings.Fields(args)...)
		// Only Open MPI's own daemons need to be told the interface.
		return l.start(l.Hosts[0], env+"PRTE_MCA_oob_tcp_if_include=eth0 PRTE_MCA_prte_if_include=eth0", append(argv, launched(t, "sum")...)...)
	}
	wantRanks(run("--host host0:3 -n 3"), 0, 0, 0)
	wantRanks(run("--host host0:2,host1:2 -n 4 -x MASTER_ADDR=host0"), 0, 0, 1, 1)
	run("--host host0,host1 -n 2").ends(false, "set MASTER_ADDR")
}

func TestUnderMPICH(t *testing.T) {
	mpiexec, env := launcherFrom(t, "GOCCL_TEST_MPICH")
	l := newLab(t, 2)
	run := func(args string) *process {
		argv := append([]string{mpiexec, "-launcher", "rsh", "-launcher-exec", netlab.Shell}, strings.Fields(args)...)
		return l.start(l.Hosts[0], env, append(argv, launched(t, "sum")...)...)
	}
	wantRanks(run("-n 3"), 0, 0, 0)
	wantRanks(run("-hosts host0,host1 -ppn 2 -n 4 -genv NCCL_COMM_ID host0:4000"), 0, 0, 1, 1)
}

func TestUnderTorchrun(t *testing.T) {
	torchrun, env := launcherFrom(t, "GOCCL_TEST_TORCHRUN")
	l := newLab(t, 2)
	run := func(host int, args string) *process {
		return l.start(l.Hosts[host], env, slices.Concat([]string{torchrun, "--no-python"}, strings.Fields(args), launched(t, "sum"))...)
	}
	wantRanks(run(0, "--standalone --nproc-per-node 3"), 0, 0, 0)
	for _, meeting := range []string{
		"--master-addr host0 --master-port 29500 --node-rank %d",
		"--rdzv-backend c10d --rdzv-endpoint host0:29400 --rdzv-id 7 --local-addr host%d",
	} {
		const shape = "--nnodes 2 --nproc-per-node 2 "
		first, second := run(0, shape+fmt.Sprintf(meeting, 0)), run(1, shape+fmt.Sprintf(meeting, 1))
		first.ends(true, "rank 0 of 4 is right", "rank 1 of 4 is right")
		second.ends(true, "rank 2 of 4 is right", "rank 3 of 4 is right")
	}
}

func TestUnderSlurm(t *testing.T) {
	l, env := newLab(t, 2), netlab.SlurmEnv+" HOME=/run "
	if err := l.StartSlurm(l.ctx); errors.Is(err, netlab.ErrNoSlurm) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if t.Failed() {
			t.Log(l.Switch.Run(l.ctx, "cat /run/slurm.log"))
		}
	}()
	run := func(more, args string) *process {
		return l.start(l.Hosts[1], env+more, slices.Concat([]string{"srun", "--immediate=60"}, strings.Fields(args), launched(t, "sum"))...)
	}
	wantRanks(run("", "-N 2 --ntasks-per-node 2"), 0, 0, 1, 1)
	wantRanks(run("", "-w host1 -N 1 -n 3"), 1, 1, 1)
	wantRanks(run("GOCCL_PORT_RANGE=20000-20004", "-N 2 -n 4 -m cyclic --mpi=pmi2"), 0, 1, 0, 1)
}
