package probe_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/transport/p2p/probe"
)

const markVariable, childVariable = "GOCCL_TEST_MARK", "GOCCL_TEST_CHILD"

// init stands for a program's own initialisers, which may do anything.
func init() {
	if path := os.Getenv(markVariable); path != "" {
		_ = os.WriteFile(path, nil, 0o600)
	}
}

func TestMain(m *testing.M) {
	_ = os.Setenv("GOCCL_TEST_GPUS", "5")
	m.Run()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// faulty gives the emulator's GPUs faults.
func faulty(t *testing.T, faults string) {
	if !cudatest.Require(t) {
		t.Skip("needs the emulator's GPUs; this machine's own are in use")
	}
	t.Setenv("GOCCL_TEST_P2P", faults)
}

func test(ctx context.Context, p probe.Prober, from, to int) error {
	p.Device = must(cuda.Open(from))
	return p.Test(ctx, must(cuda.Open(to)))
}

// probers lists the processes that a process has started for probes.
func probers(parent int) (pids []string) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/stat")) {
		var pid, name, state string
		var ppid int
		stat, _ := os.ReadFile(path) // it may have ended
		if _, err := fmt.Sscan(string(stat), &pid, &name, &state, &ppid); err == nil && ppid == parent && state != "Z" {
			pids = append(pids, pid)
		}
	}
	return pids
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > 30*time.Second {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

func noneLeft(t *testing.T) {
	t.Helper()
	eventually(t, "no child is left", func() bool { return probers(os.Getpid()) == nil })
}

func wantBroken(t *testing.T, err error, text string) {
	t.Helper()
	if _, broken := errors.AsType[probe.BrokenError](err); !broken || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want a BrokenError with %q", err, text)
	}
}

func TestSoundMemoryPassesWithoutRunningTheProgram(t *testing.T) {
	cudatest.Require(t)
	mark := filepath.Join(t.TempDir(), "mark")
	t.Setenv(markVariable, mark)
	for _, inline := range []bool{false, true} {
		start := time.Now()
		err := test(t.Context(), probe.Prober{Inline: inline, NoChild: func(why error) { t.Errorf("no child: %v", why) }}, 0, 0)
		if t.Logf("inline %v: %v", inline, time.Since(start)); err != nil {
			t.Errorf("inline %v: %v", inline, err)
		}
	}
	if _, err := os.Stat(mark); err == nil {
		t.Error("the child ran the program's initialisers")
	}
	noneLeft(t)
}

func TestWrongDataIsFound(t *testing.T) {
	for fault, text := range map[string]string{
		"zeros":   "that a kernel loaded arrived as zeros",
		"drop":    "none of the 4 MiB that a kernel stored arrived",
		"corrupt": fmt.Sprint(os.Getpagesize(), " bytes of the 4 MiB that a kernel loaded arrived wrong, from offset 3145728"),
	} {
		faulty(t, fault+":0>1")
		wantBroken(t, test(t.Context(), probe.Prober{}, 0, 1), text)
		wantBroken(t, test(t.Context(), probe.Prober{Inline: true}, 0, 1), text)
	}
	if err := test(t.Context(), probe.Prober{}, 1, 0); err != nil {
		t.Errorf("the other direction: %v", err)
	}
}

func TestStallsAndCrashesHarmNoOtherProbeNorTheProcess(t *testing.T) {
	faulty(t, "stall:0-1,stall:0-2,crash:0-3")
	var outcomes [5]error
	var probes sync.WaitGroup
	for to := 1; to < len(outcomes); to++ {
		probes.Go(func() { outcomes[to] = test(t.Context(), probe.Prober{}, 0, to) })
	}
	probes.Wait()
	wantBroken(t, outcomes[1], "did not finish within")
	wantBroken(t, outcomes[2], "did not finish within")
	wantBroken(t, outcomes[3], "segmentation fault")
	// Freeing waits for every kernel of the process.
	d := must(cuda.Open(0))
	if err := errors.Join(outcomes[4], d.Free(must(d.Alloc(1)))); err != nil {
		t.Error(err)
	}
	noneLeft(t)
}

func TestProbesFromOneGPUShareAChild(t *testing.T) {
	faulty(t, "")
	dir := t.TempDir()
	t.Setenv("GOCCL_TEST_LAUNCHES", dir+"/")
	var probes sync.WaitGroup
	for to := range 8 {
		probes.Go(func() {
			if err := test(t.Context(), probe.Prober{}, 0, 1+to%4); err != nil {
				t.Error(err)
			}
		})
	}
	probes.Wait()
	// On a starved machine some may give up waiting for their turn.
	if children := len(must(os.ReadDir(dir))); children == 0 || children == 8 {
		t.Errorf("%d processes ran 8 probes", children)
	}
}

func TestGPUThatTakesNoChildIsProbedInline(t *testing.T) {
	faulty(t, "zeros:0>2")
	t.Setenv("GOCCL_TEST_EXCLUSIVE", fmt.Sprint(os.Getpid()))
	var why error
	p := probe.Prober{NoChild: func(err error) { why = err }}
	if err := test(t.Context(), p, 0, 1); err != nil || !strings.Contains(fmt.Sprint(why), "DEVICE_UNAVAILABLE") {
		t.Errorf("got %v, and no child since %v", err, why)
	}
	wantBroken(t, test(t.Context(), p, 0, 2), "zeros")
}

// again returns a command that runs the test in a process of its own.
func again(t *testing.T, env ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^"+t.Name()+"$")
	cmd.Env = append(append(os.Environ(), childVariable+"=1"), env...)
	return cmd
}

// The GPU is lost to the process that does this.
func TestInlineStallEndsAtItsDeadline(t *testing.T) {
	if faulty(t, "stall:4>3"); os.Getenv(childVariable) != "" {
		wantBroken(t, test(t.Context(), probe.Prober{Inline: true}, 4, 3), "remains in this process")
	} else if output, err := again(t).CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestEndedContextIsNoVerdict(t *testing.T) {
	faulty(t, "stall:0-1")
	ctx, cancel := context.WithTimeout(t.Context(), 400*time.Millisecond)
	defer cancel()
	if err := test(ctx, probe.Prober{}, 0, 1); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	noneLeft(t)
}

func TestStuckChildDiesWithItsParent(t *testing.T) {
	if faulty(t, "stall:0-1"); os.Getenv(childVariable) != "" {
		for {
			_ = test(t.Context(), probe.Prober{}, 0, 1)
		}
	}
	dir := t.TempDir()
	parent := again(t, "GOCCL_TEST_LAUNCHES="+dir+"/")
	if err := parent.Start(); err != nil {
		t.Fatal(err)
	}
	var child string
	eventually(t, "a child has launched the kernel that stalls", func() bool {
		for _, child = range probers(parent.Process.Pid) {
			if launches, _ := os.ReadFile(filepath.Join(dir, child)); strings.Count(string(launches), "\n") == 2 {
				return true
			}
		}
		return false
	})
	_, _ = parent.Process.Kill(), parent.Wait()
	eventually(t, "the child has ended", func() bool {
		_, err := os.Readlink("/proc/" + child + "/exe")
		return err != nil
	})
}
