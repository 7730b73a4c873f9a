package doctor

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/launch"
	"github.com/goccl/goccl/topo"
)

const rankArgument = "doctor-rank"

func TestMain(m *testing.M) {
	if len(os.Args) != 2 || os.Args[1] != rankArgument {
		os.Exit(m.Run())
	}
	_, err := cudatest.Setup()
	var r *Report
	if err == nil {
		r, err = ThisHost(topo.Detect).Run(context.Background(), time.Minute)
	}
	if r != nil {
		err = json.NewEncoder(os.Stdout).Encode(r)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// runJob returns the report of ranks that have GPUs, real or emulated.
func runJob(t *testing.T, ranks int) (r *Report) {
	var out bytes.Buffer
	self, err := os.Executable()
	if err == nil {
		err = launch.Run(t.Context(), launch.Spec{N: ranks, Path: self, Args: []string{rankArgument}, Stdout: &out, Stderr: os.Stderr})
	}
	if err == nil {
		err = json.Unmarshal(out.Bytes(), &r)
	}
	if err != nil {
		t.Fatal(err, &out)
	}
	t.Log("\n" + r.Text())
	// What else is found depends on the machine and its load.
	r.Findings = slices.DeleteFunc(r.Findings, func(f Finding) bool { return !slices.Contains([]string{"cuda", "p2p", "job"}, f.Check) })
	kept := new(Report)
	for _, f := range r.Findings {
		kept.add(f)
	}
	kept.Uses, kept.Links = r.Uses, r.Links
	return kept
}

func transports(r *Report) (all []string) {
	for _, l := range r.Links {
		if l.GBps > 0 && l.Micros > 0 {
			all = append(all, fmt.Sprint(l.Memory, " ", l.From, ">", l.To, " ", l.Transport))
		}
	}
	return all
}

func TestJobTimesBothKindsOfMemory(t *testing.T) {
	cudatest.Require(t)
	dump := t.TempDir() + "/dump.xml"
	t.Setenv("NCCL_TOPO_DUMP_FILE", dump)
	r := runJob(t, 2)
	expect(t, r, "ok cuda: kernels run on GPU 0")
	if got, want := transports(r), []string{"host 0>1 shm", "host 1>0 shm", "device 0>1 p2p", "device 1>0 p2p"}; !slices.Equal(got, want) {
		t.Errorf("timed %q, want %q", got, want)
	}
	if _, err := os.Stat(dump); err == nil {
		t.Error("it has written a file")
	}
}

func TestJobWithBrokenP2P(t *testing.T) {
	if !cudatest.Require(t) {
		t.Skip("needs the emulator's GPUs; this machine's own are in use")
	}
	t.Setenv("GOCCL_TEST_GPUS", "3")
	t.Setenv("GOCCL_TEST_P2P", "corrupt:0>1,stall:2>0,deny:1-2")
	t.Setenv("GOCCL_STRICT", "1")
	r := runJob(t, 2)
	expect(t, r, "fault p2p: GPUs 0→1: the driver offers P2P, but 4096 bytes", "fault p2p: GPUs 2→0: the driver offers P2P, but a kernel that loads 4 MiB did not finish",
		"ok p2p: GPUs 0→2, 1→0: a kernel loaded and stored", "note p2p: GPUs 1→2, 2→1: the driver offers no", "warning job: ranks 0 and 1 fall back to shm")
	if got := transports(r); !slices.Contains(got, "device 1>0 shm") {
		t.Errorf("timed %q", got)
	}
}
