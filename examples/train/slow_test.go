//go:build slow

package main

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/examples/internal/exampletest"
	"github.com/goccl/goccl/internal/netlab"
)

func TestFashionMNIST(t *testing.T) {
	exampletest.RequireFashionMNIST(t)
	whole := job{Ranks: 4, Args: exampletest.FashionMNIST}.Run(t)
	whole.Hash(t, 4)
	// An epoch has 235 steps.
	hurt := job{Ranks: 4, Args: exampletest.FashionMNIST, KillAt: "step 360/"}.Run(t)
	hurt.Hash(t, 3)
	t.Logf("accuracy %.2f%%, and %.2f%% without rank 0 from step %v",
		whole.Accuracy(t), hurt.Accuracy(t), hurt.Number(t, `^going on from step (\d+) with 3 of 4`))
	if whole.Accuracy(t) < 85 || math.Abs(whole.Accuracy(t)-hurt.Accuracy(t)) > 1 {
		t.Error(whole, hurt)
	}
}

// In time a rounding error puts a ReLU on the other side of zero, and runs drift apart. So they
// do on one rank that only sums in another order, and they do not in a model without ReLUs.
func TestFourRanksFollowOneOnFashionMNIST(t *testing.T) {
	exampletest.RequireFashionMNIST(t)
	run := func(ranks int, more string) exampletest.Output {
		out := job{Ranks: ranks, Args: more + " -epochs 1 -every 1 " + exampletest.FashionMNIST}.Run(t)
		out.Hash(t, ranks)
		return out
	}
	const steps = 235
	one, four := run(1, ""), run(4, "")
	early, late, reordered := four.LossGap(t, one, 1, 10), four.LossGap(t, one, 1, steps), run(1, "-accumulate 4").LossGap(t, one, 1, steps)
	linear := run(4, "-hidden=").LossGap(t, run(1, "-hidden="), 1, steps)
	t.Logf("the losses differ by up to %.2g in 10 steps and %.2g in an epoch; on one rank, reordered, by %.2g; without ReLUs by %.2g",
		early, late, reordered, linear)
	if max(early, linear) > 1e-5 || late > 0.03 {
		t.Fail()
	}
}

func TestWithNoArguments(t *testing.T) {
	if out, err := alone(t, ""); err != nil || out.Accuracy(t) < 90 {
		t.Fatalf("%v\n%s", err, out)
	}
}

func newLab(t testing.TB) *netlab.Lab {
	lab, err := netlab.New(t.Context(), 2)
	if errors.Is(err, netlab.ErrUnavailable) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { lab.Close() })
	return lab
}

// The sum of two ranks has one order, so every launcher must give the same bits.
func TestUnderLaunchers(t *testing.T) {
	const args = "-hidden 16 -steps 40"
	want := job{Ranks: 2, Args: args}.Run(t).Hash(t, 2)
	onTwoHosts := func(t *testing.T, lab *netlab.Lab, launcher string, env ...string) {
		cmd := lab.Hosts[0].Command(exampletest.Context(t), slices.Concat(strings.Fields(launcher), exampletest.Command(t, args))...)
		cmd.Env = slices.Concat(cmd.Env, env, []string{"HOME=" + t.TempDir()})
		if out, err := cmd.CombinedOutput(); err != nil || exampletest.Output(out).Hash(t, 2) != want {
			t.Errorf("want the hash %s, got %v:\n%s", want, err, out)
		}
	}
	for variable, flags := range map[string]string{
		"GOCCL_TEST_OPENMPI": "--allow-run-as-root --bind-to none --prtemca plm_ssh_agent " + netlab.Shell + " --host host0,host1 -x MASTER_ADDR=host0",
		"GOCCL_TEST_MPICH":   "-launcher rsh -launcher-exec " + netlab.Shell + " -hosts host0,host1 -genv MASTER_ADDR host0",
	} {
		t.Run(variable, func(t *testing.T) {
			mpirun := os.Getenv(variable)
			if mpirun == "" {
				t.Skipf("%s names no launcher", variable)
			}
			t.Setenv("PATH", filepath.Dir(mpirun)+":"+os.Getenv("PATH"))
			onTwoHosts(t, newLab(t), mpirun+" -n 2 "+flags, "PRTE_MCA_oob_tcp_if_include=eth0", "PRTE_MCA_prte_if_include=eth0")
		})
	}
	t.Run("srun", func(t *testing.T) {
		lab := newLab(t)
		if err := lab.StartSlurm(t.Context()); errors.Is(err, netlab.ErrNoSlurm) {
			t.Skip(err)
		} else if err != nil {
			t.Fatal(err)
		}
		onTwoHosts(t, lab, "srun --immediate=60 -N 2 -n 2", netlab.SlurmEnv)

		// Rank 0 dies of SIGPIPE, and its task of SIGKILL. It has more to print than a pipe holds.
		const doom = `[ $SLURM_PROCID != 0 ] && exec "$@"; "$@" | head -n 5; kill -KILL $$`
		argv := append(strings.Fields("srun --kill-on-bad-exit=0 --wait=0 -N 2 -n 3 sh -c"), doom, "sh")
		cmd := lab.Hosts[0].Command(exampletest.Context(t), append(argv, exampletest.Command(t, "-hidden 8 -batch 32 -steps 1500 -every 1")...)...)
		cmd.Env = append(cmd.Env, netlab.SlurmEnv, "HOME="+t.TempDir())
		out, _ := cmd.CombinedOutput() // srun's status is that of the dead task
		exampletest.Output(out).Hash(t, 2)
	})
}
