package perf

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/launch"
)

// roleVariable makes the test binary a benchmark program.
const roleVariable = "PERF_TEST_ROLE"

// collectiveVariable names its collective, if that is not AllReduce.
const collectiveVariable = "PERF_TEST_COLLECTIVE"

func TestMain(m *testing.M) {
	collective := harness.AllReduce
	for _, c := range harness.Collectives {
		if c.Name == os.Getenv(collectiveVariable) {
			collective = *c
		}
	}
	switch os.Getenv(roleVariable) {
	case "":
		os.Exit(m.Run())
	case "gpu":
		if _, err := cudatest.Setup(); err != nil {
			panic(err)
		}
	case "wrong": // the last rank's last element stays as it was
		collective.Run = func(ctx context.Context, c *comm.Comm, a *harness.Args) error {
			dst, src, op := a.Dst, a.Src, a.Op
			n := dst.Len()
			last := dst.Range(n-1, n)
			if c.Rank() == c.Size()-1 {
				last = comm.Slice(make([]float32, 1))
			}
			return errors.Join(c.AllReduce(ctx, dst.Range(0, n-1), src.Range(0, n-1), op), c.AllReduce(ctx, last, src.Range(n-1, n), op))
		}
	case "stuck":
		collective.Run = func(ctx context.Context, _ *comm.Comm, _ *harness.Args) error {
			<-ctx.Done()
			return ctx.Err()
		}
	}
	os.Exit(Main(&collective, os.Args[1:], os.Stdout, os.Stderr))
}

type result struct {
	status         int
	stdout, stderr string
}

func runProgram(t *testing.T, role, args string, env ...string) result {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), self, strings.Fields(args)...)
	cmd.Env = slices.Concat(os.Environ(), env, []string{roleVariable + "=" + role})
	if role != "gpu" {
		cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES=")
	}
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// expect returns the table's rows.
func (r result) expect(t *testing.T, status int, phrases ...string) [][]string {
	t.Helper()
	if r.status != status {
		t.Fatalf("status %d, want %d\n%s%s", r.status, status, r.stdout, r.stderr)
	}
	for _, phrase := range phrases {
		if !strings.Contains(r.stdout+r.stderr, phrase) {
			t.Errorf("no %q in\n%s%s", phrase, r.stdout, r.stderr)
		}
	}
	var rows [][]string
	width := 13 + 4*strings.Count(r.stdout, "i_min")
	for line := range strings.Lines(r.stdout) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		if rows = append(rows, strings.Fields(line)); len(rows[len(rows)-1]) != width {
			t.Fatalf("not %d columns: %q", width, line)
		}
	}
	return rows
}

func TestWithoutFlagsOrGPUItRunsTwoHostProcesses(t *testing.T) {
	r := runProgram(t, "plain", "-b 8 -e 1M -f 8")
	rows := r.expect(t, 0, "Rank  1", "# Memory: host, ordinary slices\n", "# Transport: shm\n", "# Algorithm: ", "# Out of bounds values : 0 OK\n")
	if len(rows) != 6 || strings.Contains(r.stdout, "Rank  2") {
		t.Fatal(r.stdout)
	}
	for i, row := range rows {
		want := []string{strconv.Itoa(8 << (3 * i)), strconv.Itoa(2 << (3 * i)), "float", "sum", "-1"}
		if !slices.Equal(row[:5], want) || row[8] != "0" || row[12] != "0" {
			t.Errorf("row %v", row)
		}
	}
}

func TestShapes(t *testing.T) {
	for _, c := range []struct {
		role, args, phrase string
		ranks, rows        int
	}{
		{"plain", "-g 0 -t 3 -d all -o all -b 100 -e 100 -u 1", "Transport: p2p", 3, 76},
		{"plain", "--procs 2 -t 2 -R 1 -z 1 -a 3 --rewrite -b 0 -e 2K -i 1K", "Transport: p2p, shm", 4, 3},
		{"plain", "--procs=1 --minbytes 4 --maxbytes 4 --check 0 --datatype Float16", "N/A", 1, 1},
		{"gpu", "-b 8 -e 64K -f 64", "device, cuMemAlloc", 0, 3},
		{"gpu", "-g 3 -R 2 -z 2 --rewrite -d bfloat16 -o avg -b 1K -e 1K", "device, comm.AllocDevice", 3, 1},
		{"gpu", "-t 2 -G 2 -b 1K -e 1K", "graph: 2", 2, 1},
		{"gpu", "--procs 2 -b 1K -e 1K", "device, cuMemAlloc", 2, 1},
		{"gpu", "--procs 2 -R 1 -b 1M -e 1M", "comm.Register", 2, 1},
	} {
		t.Run(c.role+" "+c.args, func(t *testing.T) {
			if c.role == "gpu" {
				cudatest.Require(t)
			}
			r := runProgram(t, c.role, "-n 3 "+c.args)
			rows := r.expect(t, 0, c.phrase, ": 0 OK")
			if ranks := strings.Count(r.stdout, "#  Rank"); len(rows) != c.rows || ranks != c.ranks && c.ranks > 0 {
				t.Errorf("want %d rows and %d ranks:\n%s", c.rows, c.ranks, r.stdout)
			}
		})
	}
}

func TestCollectives(t *testing.T) {
	for name, want := range map[string]struct {
		row     string // size, count, type, redop, root
		bus     float64
		inPlace string
	}{
		"allgather":     {"960 80 float none -1", 2. / 3, "0"},
		"reducescatter": {"960 80 float max -1", 2. / 3, "0"},
		"broadcast":     {"1000 250 float none 2", 1, "0"},
		"reduce":        {"1000 250 float max 2", 1, "0"},
		"alltoall":      {"960 80 float none -1", 2. / 3, absent},
		"sendrecv":      {"1000 250 float none -1", 1, absent},
		"gather":        {"960 80 float none 2", 2. / 3, "0"},
		"scatter":       {"960 80 float none 2", 2. / 3, "0"},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "out.json")
			r := runProgram(t, "plain", "-g 0 -t 3 -b 8 -e 1000 -f 125 -n 3 -r 2 -o max -m 2 -I 1 -K 1 -J "+path, collectiveVariable+"="+name)
			row := r.expect(t, 0, name+"_perf", "agg iters: 2", ": 0 OK")[1]
			if strings.Join(row[:5], " ") != want.row || row[8] != "0" || row[16] != want.inPlace {
				t.Errorf("row %v", row)
			}
			text, err := os.ReadFile(path)
			var rep report
			if err := errors.Join(err, json.Unmarshal(text, &rep)); err != nil {
				t.Fatal(err)
			}
			got := rep.Results[1]
			if math.Abs(got.OutOfPlace.Bus/got.OutOfPlace.Algorithm-want.bus) > 1e-9 || len(got.OutOfPlaceEach.Times) != 3 || got.OutOfPlaceEach.Min <= 0 {
				t.Errorf("%s", text)
			}
		})
	}
}

func TestSpread(t *testing.T) {
	got := newSpread([]float64{100, 9, 2, 4, 4, 5, 5, 4, 7}, 1)
	if text := fmt.Sprint(got.Min, got.Max, got.Mean, got.P50, got.P99, got.Deviation, got.Variation, len(got.Times)); text != "2 9 5 4 9 2 40 9" {
		t.Error(text)
	}
}

func TestWrongElementFailsTheRun(t *testing.T) {
	for _, shape := range []string{"--procs 2", "-g 0 -t 3"} {
		rows := runProgram(t, "wrong", shape+" -b 1K -e 1K").expect(t, 1, "Out of bounds values : 2 FAILED", "validation failed")
		if rows[0][8] != "1" || rows[0][12] != "1" {
			t.Errorf("%s: row %v", shape, rows[0])
		}
	}
}

func TestTimeout(t *testing.T) {
	runProgram(t, "stuck", "-g 0 -t 2 -b 8 -e 8 -T 1").expect(t, 1, "no progress for 1s")
}

func TestJSON(t *testing.T) {
	const secret = "5ec2e75ec2e75ec2e75ec2e7"
	taken := filepath.Join(t.TempDir(), "out.json")
	if err := os.WriteFile(taken, []byte("mine"), 0o600); err != nil {
		t.Fatal(err)
	}
	runProgram(t, "plain", "-g 0 -t 4 -b 1K -e 2K -f 2 -J "+taken, "GOCCL_TOKEN="+secret).expect(t, 0, "out.1.json")
	if old, err := os.ReadFile(taken); err != nil || string(old) != "mine" {
		t.Errorf("the existing file holds %q, %v", old, err)
	}
	text, err := os.ReadFile(strings.TrimSuffix(taken, "json") + "1.json")
	var rep report
	if err := errors.Join(err, json.Unmarshal(text, &rep)); err != nil {
		t.Fatal(err)
	}
	if bytes.Contains(text, []byte(secret)) || len(rep.Results) != 2 || len(rep.Devices) != 4 || !rep.Wrong.Okay {
		t.Fatalf("%s", text)
	}
	near := func(a, b float64) bool { return math.Abs(a-b) <= 1e-9*b }
	sum := 0.0
	for _, row := range rep.Results {
		for _, c := range []*cell{row.OutOfPlace, row.InPlace} {
			if sum += c.Bus; !near(c.Algorithm*c.Time*1e3, float64(row.Size)) || !near(c.Bus, 1.5*c.Algorithm) {
				t.Errorf("%d bytes: %+v", row.Size, c)
			}
		}
	}
	if !near(rep.Bandwidth.Mean, sum/4) {
		t.Errorf("mean %v, want %v", rep.Bandwidth.Mean, sum/4)
	}
}

func TestBadFlags(t *testing.T) {
	for args, cause := range map[string]string{
		"-b 1X": "want a size", "-b 64M": "-b 64M is greater than -e 32M", "-b 0 -f 2": "-b 0", "-n 0": "-n (--iters) is 0",
		"-d f4": "want int8", "-o mean": "want sum", "-d int8 -o mulsum": "floating-point", "-G 1 -I 1": "-G and -I", "-K 20": "less than -n",
		"-m 0": "-m (--agg_iters) is 0", "-I 1 -n 2000000": "with -I", "-r -1": "-r (--root)", "-z 4": "want 0 to 3", "-g -1": "-g (--ngpus) is -1", "--procs 0": "--procs is 0",
		"-J out.txt": ".json", "-G 1 -z 1": "exclude", "--nope": "unknown flag", "8M": "unexpected argument", "-t 64 -g 64": "over 1024 ranks",
	} {
		var stderr strings.Builder
		if status := Main(&harness.AllReduce, strings.Fields(args), io.Discard, &stderr); status != 2 || !strings.Contains(stderr.String(), cause) {
			t.Errorf("%s: status %d, %q; want %q", args, status, stderr.String(), cause)
		}
	}
}

func TestImpossibleRuns(t *testing.T) {
	for args, cause := range map[string]string{
		"-r 2": "ranks 0 to 1", "-g 1": "cannot use a GPU", "-G 1": "-G needs device memory", "-b 4096G -e 4096G": "this machine has",
		"-t 1 -b 8 -e 8 -J " + filepath.Join(t.TempDir(), "absent", "x.json"): "no such file",
	} {
		runProgram(t, "plain", args).expect(t, 1, cause)
	}
}

func TestPlace(t *testing.T) {
	alone, second := launch.Job{Size: 1, Launcher: noLauncher}, launch.Job{Rank: 5, Size: 8, LocalRank: 1, Launcher: "Slurm"}
	for _, c := range []struct {
		args     string
		launcher launch.Job
		gpus     int
		want     string // processes, ranks in each, their devices
	}{
		{"", alone, 0, "2 1 []"},
		{"-g 0", alone, 0, "2 1 []"},
		{"-t 4", alone, 0, "1 4 []"},
		{"", alone, 1, "1 2 [0 0]"},
		{"", alone, 4, "1 4 [0 1 2 3]"},
		{"-g 1", alone, 4, "1 1 [0]"},
		{"-t 2 -g 2", alone, 3, "1 4 [0 1 2 0]"},
		{"--procs 4", alone, 2, "4 1 [0]"},
		{"", second, 0, "1 1 []"},
		{"", second, 8, "1 1 [1]"},
		{"-g 4", second, 8, "1 4 [4 5 6 7]"},
	} {
		o, err := parse(&harness.AllReduce, strings.Fields("-b 8 -e 8 "+c.args), io.Discard)
		if err != nil {
			t.Fatal(err)
		}
		job, processes, err := o.place(c.launcher, c.gpus)
		if got := fmt.Sprint(processes, job.Ranks, job.Devices); err != nil || got != c.want {
			t.Errorf("%+v: got %s, %v", c, got, err)
		}
	}
}

func TestRowFormat(t *testing.T) {
	var out strings.Builder
	row{Size: 1024, Count: 256, Type: "float", Op: "sum", Root: "-1", OutOfPlace: &cell{9.5, 0.108, 1234.56, new(0)}, InPlace: &cell{Time: 123456789}}.write(&out)
	const want = "        1024           256     float     sum      -1     9.50    0.11  1234.6       0  1.2e+08    0.00    0.00     N/A\n"
	if out.String() != want {
		t.Errorf("got  %q\nwant %q", out.String(), want)
	}
}

func TestCombine(t *testing.T) {
	for average, want := range []float64{2, 4, 1, 9} {
		if got := combine([]float64{2, 9, 1}, average); got != want {
			t.Errorf("-a %d gave %v, want %v", average, got, want)
		}
	}
}
