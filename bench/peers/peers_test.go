package main

import (
	"encoding/json"
	"errors"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != driverCommand {
		os.Setenv("GORACE", "atexit_sleep_ms=0 "+os.Getenv("GORACE")) //nolint:errcheck // it only spares each driver a second
		os.Exit(m.Run())
	}
	if slices.Contains(os.Args, "-g") {
		if _, err := cudatest.Setup(); err != nil {
			panic(err)
		}
	}
	main()
}

func mustParse(t *testing.T, args string) *options {
	t.Helper()
	o, err := parse(strings.Fields(args), io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	return o
}

func floats(collective string, bytes int, flags string) step {
	return step{collective: collective, typ: comm.TypeFloat32, bytes: bytes, calls: 1, iterations: 10, flags: flags}
}

// singlePeer builds the shared sweep round a library of one rank.
func singlePeer(t *testing.T) func(fault string) peer {
	t.Helper()
	if _, err := exec.LookPath("gcc"); err != nil {
		t.Skip(err)
	}
	dir := t.TempDir()
	single, err := os.ReadFile("testdata/single.c")
	if errors.Is(err, os.ErrNotExist) {
		t.Skip(err)
	}
	if err := errors.Join(err, os.CopyFS(dir, sources), os.WriteFile(filepath.Join(dir, "single.c"), single, 0o600)); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command("gcc", "-Wall", "-Werror", "-Idrivers", "-o", "single", "single.c", "drivers/sweep.c")
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return func(fault string) peer {
		return peer{name: fault, command: func(setting) command {
			return command{argv: []string{filepath.Join(dir, "single")}, env: []string{"FAULT=" + fault}}
		}}
	}
}

func compareWith(t *testing.T, args string, peers ...peer) (result comparison, stdout, log string, err error) {
	t.Helper()
	o := mustParse(t, args)
	o.jsonPath = filepath.Join(t.TempDir(), "out.json")
	var out, logged strings.Builder
	err = o.compare(t.Context(), peers, &out, &logged)
	var results []comparison
	text, readErr := os.ReadFile(o.jsonPath)
	if readErr = errors.Join(readErr, json.Unmarshal(text, &results)); readErr != nil || len(results) != 1 {
		t.Fatalf("%v, %v\n%s", err, readErr, &logged)
	}
	return results[0], out.String(), logged.String(), err
}

func TestRoundsRotate(t *testing.T) {
	result, stdout, log, err := compareWith(t, "-e 2M -f 512 --rounds 2 --batches 2 --effort 0.001", singlePeer(t)("good"))
	if err != nil {
		t.Fatalf("%v\n%s", err, log)
	}
	var order []string
	for line := range strings.Lines(log) {
		order = append(order, strings.Fields(line)[4])
	}
	if got := strings.Join(order, ""); got != "goccl,goccl-alloc,good,goccl-alloc,good,goccl," {
		t.Errorf("order %s", got)
	}
	for _, row := range result.Rows {
		if len(row.Samples["goccl"]) != 4 || len(row.Samples["goccl-alloc"]) != 4 || len(row.Samples["good"]) != 4 {
			t.Errorf("%+v", row)
		}
	}
	if len(result.Rows) != 6 || !strings.Contains(stdout, "geometric mean over 3 sizes, goccl-alloc against good") || !strings.Contains(stdout, "goccl over shm") {
		t.Error(stdout)
	}
}

func TestGPUSuite(t *testing.T) {
	cudatest.Require(t)
	result, stdout, log, err := compareWith(t, "--gpu --alloc --collective allreduce,sendrecv --ranks 2 -e 2K --rounds 1 --batches 1 --effort 0.01", singlePeer(t)("good"))
	if err != nil {
		t.Fatalf("%v\n%s", err, log)
	}
	if len(result.Rows) != 12 || result.Floors == nil || len(result.Floors.Rows) != 3 || len(result.Floors.Rows[0].Shares) != 5 || !strings.Contains(stdout, "# sendrecv, 2 ranks, waited") {
		t.Error(stdout)
	}
}

func TestPCIeFloor(t *testing.T) {
	cudatest.Require(t)
	result, stdout, log, err := compareWith(t, "--gpu --transport shm --sms 2 --ranks 2 -e 1K --rounds 1 --batches 1 --effort 0.01", singlePeer(t)("good"))
	if err != nil || result.Floors == nil || result.Floors.Kind != pcieFloor || !strings.Contains(stdout, "pcie floor at 1K") {
		t.Fatalf("%v\n%s%s", err, stdout, log)
	}
	f := floors{Kind: pcieFloor, Rates: map[string]float64{upRate: 1, downRate: 50, bothRate: 40}}
	// 4 MB cross each way at once, and 2 MB more come down alone.
	if got := f.time(point{Collective: "allreduce", Bytes: 1e6}, 4); math.Abs(got-140) > 1e-9 {
		t.Errorf("the floor is %v us", got)
	}
}

func TestGPUSettings(t *testing.T) {
	for args, want := range map[string][]string{
		"--sms 16 --peers nccl-tuned":                {"GOCCL_MAX_CTAS=16", "NCCL_MAX_CTAS=16", "NCCL_MIN_CTAS=16", "NCCL_SYM_CTAS=16"},
		"--procs --transport tcp --peers nccl":       {"NCCL_MAX_CTAS=64"},
		"--procs --transport tcp --peers nccl-tuned": {"NCCL_MAX_CTAS=64", "NCCL_SOCKET_NTHREADS=2"},
		"--procs --transport tcp --peers nccl-wide":  {"NCCL_MAX_CTAS=64", "NCCL_MIN_CTAS=64", "NCCL_SOCKET_NTHREADS=2"},
	} {
		o := mustParse(t, "--gpu "+args)
		contenders, err := o.contenders(o.chosen(), 2)
		if err != nil {
			t.Fatal(err)
		}
		env := strings.Join(slices.Concat(contenders[0].Env, contenders[1].Env), " ")
		if got := regexp.MustCompile(`\w+(CTAS|NTHREADS)=\d+`).FindAllString(env, -1); !slices.Equal(got, want) {
			t.Errorf("%s: %v, want %v", args, got, want)
		}
	}
}

func TestMisbehavingPeers(t *testing.T) {
	build := singlePeer(t)
	for fault, want := range map[string]struct {
		phrase  string
		samples int // at 8 bytes
	}{
		"short":  {"1 wrong elements at 2097152 bytes out of place", 0},
		"input":  {"1 wrong elements at 2097152 bytes out of place", 0},
		"silent": {"left out samples", 0},
		"hang":   {"allreduce of 2097152 bytes: not finished, and no sample for 1s", 1},
	} {
		o := mustParse(t, "--rounds 3")
		if fault == "hang" {
			o.stall = time.Second
		}
		contenders, err := o.contenders([]peer{build(fault)}, 2)
		if err != nil {
			t.Fatal(err)
		}
		var log strings.Builder
		c := contenders[len(contenders)-1]
		steps := []step{floats("allreduce", 8, "oib"), floats("allreduce", 2<<20, "oib"), floats("alltoall", 64, "ob")}
		for round := range o.rounds {
			o.runRound(t.Context(), round, []*contender{c}, func(*contender) []step { return steps }, &log)
		}
		if c.Failures["allreduce"] == "" || len(c.samples[steps[0].point(false, true)]) != want.samples || strings.Count(log.String(), want.phrase) != 1 {
			t.Errorf("%s: samples %v, log:\n%s", fault, c.samples, &log)
		}
		if got := len(c.samples[steps[2].point(false, true)]); got != 3*digit(fault != "silent") {
			t.Errorf("%s: the next collective has %d samples, log:\n%s", fault, got, &log)
		}
	}
}

func TestAllCollectives(t *testing.T) {
	result, stdout, log, err := compareWith(t, "--collective ALL -b 4 -e 1K -f 256 --rounds 1 --effort 0.001", singlePeer(t)("good"))
	if err != nil {
		t.Fatalf("%v\n%s", err, log)
	}
	_, overview, _ := strings.Cut(stdout, "# Summary")
	for _, name := range collectiveNames() {
		if !regexp.MustCompile(`(?m)^` + name + ` +2 +float32 +alone +goccl +\d`).MatchString(overview) {
			t.Errorf("no ratio for %s in\n%s", name, overview)
		}
	}
	if slices.ContainsFunc(result.Means, func(m mean) bool { return m.Partial }) || len(result.GroupCosts) != 3 || !strings.Contains(stdout, "200 x 4K") {
		t.Error(stdout)
	}
}

func TestSummary(t *testing.T) {
	steps := []step{floats("allreduce", 8, "oiqw"), floats("allreduce", 1000, "oiqw")}
	timed := func(name string, isPeer bool, small, large []float64) *contender {
		return &contender{Name: name, Peer: isPeer, samples: map[point][]float64{
			steps[0].point(false, false): small, steps[0].point(true, false): small, steps[1].point(false, false): large, steps[1].point(true, false): large,
		}}
	}
	own := timed("goccl", false, []float64{1, 100, 0.5}, []float64{9, 11})
	own.rates = map[string]float64{copyRate: 1e9}
	contenders := []*contender{own, timed("a", true, []float64{2}, []float64{320}), timed("b", true, []float64{3}, []float64{80}), timed("c", true, []float64{5}, nil)}
	c := mustParse(t, "--gpu").summarize(contenders, steps, 4)
	if len(c.Means) != 4 {
		t.Fatalf("means %+v", c.Means)
	}
	for i, want := range []mean{{Against: fastest, Sizes: 2, Both: 4}, {Against: "a", Sizes: 2, Both: 8}, {Against: "b", Sizes: 2, Both: math.Sqrt(24)}, {Against: "c", Sizes: 1, Both: 5}} {
		if got := c.Means[i]; got.Against != want.Against || got.Sizes != want.Sizes || got.Partial != (want.Sizes < 2) || math.Abs(got.Both-want.Both) > 1e-9 {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	if f := c.Floors.Rows[0]; c.Rows[2].Ratios["goccl"] != 8 || f.Time != 8 || f.Shares["goccl"] != 0.8 {
		t.Errorf("row %+v, floor %+v", c.Rows[2], f)
	}
}

func TestPeersWithAnAllocator(t *testing.T) {
	steps := []step{floats("alltoall", 8, "ob")}
	var contenders []*contender
	for i, name := range []string{"goccl", "heap", "a", "b"} {
		c := newContender(name, i > 0, command{allocates: name == "heap"})
		c.samples[steps[0].points()[0]], contenders = []float64{float64(i + 1)}, append(contenders, c)
	}
	c := mustParse(t, "--collective alltoall").summarize(contenders, steps, 2)
	if all, plain := c.Means[0], c.Means[1]; all.Against != fastest || all.Both != 2 || plain.Against != fastestPlain || math.Abs(plain.Both-3) > 1e-9 {
		t.Errorf("%+v", c.Means)
	}
}

func TestCSV(t *testing.T) {
	o := mustParse(t, "--gpu --sms 16 --collective allreduce,group -b 1M -e 1M")
	o.csvPath = filepath.Join(t.TempDir(), "out.csv")
	steps, own := o.steps(4), newContender("goccl", false, command{})
	for _, s := range steps {
		own.samples[s.point(true, false)] = []float64{8, 2, 4}
	}
	err := o.save([]*comparison{o.summarize([]*contender{own}, steps, 4)})
	text, _ := os.ReadFile(o.csvPath)
	if _, rows, _ := strings.Cut(string(text), "\n"); err != nil || rows != "allreduce,float32,device,4 threads,p2p,alone,queued,16 multiprocessors,in place,goccl,1048576,4,2,8,393.22\n" {
		t.Errorf("%v\n%s", err, text)
	}
}

func TestGroupSummary(t *testing.T) {
	o := mustParse(t, "--collective group")
	steps := o.steps(2)
	timed := func(name string, isPeer bool, group, single float64) *contender {
		c := &contender{Name: name, Peer: isPeer, samples: map[point][]float64{}}
		for _, inPlace := range []bool{false, true} {
			c.samples[steps[0].point(inPlace, true)], c.samples[steps[1].point(inPlace, true)] = []float64{group}, []float64{single}
		}
		return c
	}
	c := o.summarize([]*contender{timed("goccl", false, 30, 20), timed("a", true, 120, 10)}, steps, 2)
	if ratio, cost := c.meanCell(groupName, "goccl", "a", true), c.GroupCosts[0]; ratio != "4.00 (4.00 at 4K)" || cost != (groupCost{"goccl", true, 1.5, 1.5}) {
		t.Errorf("ratio %s, cost %v", ratio, cost)
	}
}

func TestOverview(t *testing.T) {
	o := mustParse(t, "-d float32,float16 --rewrite -b 512K -e 2M")
	steps := o.steps(2)
	own, rival := newContender("goccl", false, command{}), newContender("rival", true, command{})
	for _, s := range steps {
		for _, p := range s.points() {
			own.samples[p], rival.samples[p] = []float64{10}, []float64{float64(30 - 10*digit(p.Rewrite))}
			if p.Type == "float16" && p.InPlace {
				own.samples[p][0] = map[int]float64{512 << 10: 10, 1 << 20: 160, 2 << 20: 10}[p.Bytes]
			}
		}
	}
	var results []*comparison
	for _, d := range o.data() {
		results = append(results, o.summarize([]*contender{own, rival}, d.of(steps), 2))
	}
	var out strings.Builder
	if err := writeOverview(&out, results); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"allreduce 2 float32 alone goccl 3.00 (3.00 at 512K) - -", "allreduce 2 float32 rewritten goccl 2.00 (2.00 at 512K) - -",
		"allreduce 2 float16 alone goccl 1.89 (0.188 at 1M) - 0.500 (0.0625 at 1M)",
	} {
		if !strings.Contains(strings.Join(strings.Fields(out.String()), " "), want) {
			t.Errorf("no %q in\n%s", want, &out)
		}
	}
}

func TestBadFlags(t *testing.T) {
	for args, cause := range map[string]string{
		"--ranks 1": "counts from 2", "-b 6": "multiple of 4", "-f 1": "at least 2", "--transport p2p": "shm, tcp", "--peers nccl": "openmpi",
		"--procs": "need --gpu", "--gpu --transport tcp": "needs --procs", "--prefix mpi=x": "cuda, gloo, impi", "--effort NaN": "--effort",
		"--collective scan": "allreduce, group", "--collective=": "empty", "--collective gather --ranks 4 -e 8": "each of 4 ranks", "--stall 0": "positive",
		"--sms 16": "--gpu", "--gpu --peers nccl-wide": "needs --transport tcp",
		"--seed 2": "needs --sweep", "--sweep --rewrite": "not go with --sweep", "--growth --peers mpich": "not go with --growth", "--growth -e 256M": "range of sizes", "--sweep --gpu --host": "exclude", "--sweep --list --host -e 9 --cells h0": "not in the sample",
		"-d int8": "float32, bfloat16", "--datatype=": "empty", "-d int64,int64": "once each", "-d float32,int64 -b 4": "multiple of 8",
		"--sweep -e 8": "sizes between", "--sweep --transport udp": "tcp, ib", "--sweep --collective group": "groups every",
		"--build a --bin b": "exclude", "--rounds 0": "positive", "x": "unexpected", "--gpu -e 8": "greater than",
		"--root " + t.TempDir(): "found no peer", "--peers mpich --root " + t.TempDir(): "mpich is not installed",
	} {
		var stderr strings.Builder
		if status := run(strings.Fields(args), io.Discard, &stderr); status == 0 || !strings.Contains(stderr.String(), cause) {
			t.Errorf("%s: status %d, %q; want %q", args, status, stderr.String(), cause)
		}
	}
}
