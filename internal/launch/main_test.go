package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/config"
)

// TestMain lets the test binary stand in for a rank, and for a launcher of two
// ranks that run a shell script.
func TestMain(m *testing.M) {
	switch {
	case len(os.Args) == 2 && os.Args[1] == "rank":
		exitWith(printJob())
	case len(os.Args) == 3 && os.Args[1] == "launcher":
		spec := script(2, os.Args[2])
		spec.Stdin, spec.Stdout, spec.Stderr = os.Stdin, os.Stdout, os.Stderr
		exitWith(Run(context.Background(), spec))
	}
	os.Exit(m.Run())
}

func exitWith(err error) {
	if err == nil {
		os.Exit(0)
	}
	fmt.Fprintln(os.Stderr, err)
	if exit, ok := errors.AsType[*ExitError](err); ok {
		os.Exit(exit.Code)
	}
	os.Exit(1)
}

func printJob() error {
	cfg, err := config.Load()
	if err != nil {
		return err
	}
	j, err := Detect(cfg)
	fmt.Printf("job %d/%d %d @%s %x\n", j.Rank, j.Size, j.LocalRank, j.Address, j.Secret)
	return err
}

// oneHostSecret checks that output is printJob's from each of n ranks of a
// one-host job, and returns their secret.
func oneHostSecret(t *testing.T, output string, n int) string {
	t.Helper()
	_, rest, _ := strings.Cut(output, "@ ")
	secret, _, _ := strings.Cut(rest, "\n")
	// Open MPI may number local ranks in another order than ranks.
	for i := range n {
		for _, want := range []string{fmt.Sprintf("job %d/%d ", i, n), fmt.Sprintf(" %d @ %s\n", i, secret)} {
			if len(secret) != 64 || !strings.Contains(output, want) {
				t.Fatalf("no %q in:\n%s", want, output)
			}
		}
	}
	return secret
}

func script(n int, text string) Spec {
	return Spec{N: n, Path: "sh", Args: []string{"-c", text}}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// patience only keeps a broken test from hanging.
const patience = time.Minute

// awaitState waits for processes to reach one of states: the letters of
// /proc/PID/stat, with X for a process that is gone.
func awaitState(t *testing.T, states string, pids ...int) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for _, pid := range pids {
		for {
			stat, err := readProcStat(pid)
			if err != nil {
				stat.state = "X"
			}
			if strings.Contains(states, stat.state) {
				break
			}
			if time.Now().After(deadline) {
				t.Fatalf("process %d (%s) is in state %s, want one of %s", pid, stat.name, stat.state, states)
			}
			time.Sleep(5 * time.Millisecond)
		}
	}
}
