// Package exampletest runs an example's test binary as the example, and reads what it prints.
package exampletest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/launch"
)

// FashionMNIST is where Debian's dataset-fashion-mnist puts its files.
const FashionMNIST = "/usr/share/datasets/fashion-mnist"

// RequireFashionMNIST skips the test if the package is absent.
func RequireFashionMNIST(t testing.TB) {
	t.Helper()
	if _, err := os.Stat(FashionMNIST); err != nil {
		t.Skip("needs Debian's dataset-fashion-mnist")
	}
}

// Main is a TestMain. In the processes that the tests start, it runs main.
func Main(m *testing.M, main func()) {
	const asProgram = "GOCCL_TEST_AS_PROGRAM"
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	if err := errors.Join(os.Setenv(asProgram, "1"), os.Setenv("GORACE", "atexit_sleep_ms=0")); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// Context ends with the test, or when a job must have hung.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 15*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// Command returns the example's path, and then the arguments, which spaces separate.
func Command(t testing.TB, args string) []string {
	t.Helper()
	self, err := os.Executable()
	check(t, err)
	return append([]string{self}, strings.Fields(args)...)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Job is processes under goccl run.
type Job struct {
	Ranks int
	Args  string
	Env   []string
	// Apart makes each process a job of one.
	Apart bool
	// If KillAt is set, rank 0 gets SIGKILL when a line starts with it. The job
	// may have printed up to 8 KiB more by then.
	KillAt string
}

// Run fails the test unless the job succeeds.
func (j Job) Run(t testing.TB) Output {
	t.Helper()
	r, w, err := os.Pipe()
	check(t, err)
	defer r.Close()
	_, err = unix.FcntlInt(r.Fd(), unix.F_SETPIPE_SZ, 4096)
	check(t, err)
	script := `echo "rank $RANK is process $$"; exec "$@"`
	if j.Apart {
		script = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1; " + script
	}
	spec := launch.Spec{
		N: j.Ranks, Env: j.Env, Stdout: w, Stderr: w,
		Path: "sh", Args: append([]string{"-c", script, "sh"}, Command(t, j.Args)...),
	}
	if j.KillAt != "" {
		spec.MaxFailures = 1
	}
	ctx, ended := Context(t), make(chan error, 1)
	go func() { ended <- errors.Join(launch.Run(ctx, spec), w.Close()) }()
	var out Output
	for lines, killAt := bufio.NewScanner(r), j.KillAt; lines.Scan(); {
		if out += Output(lines.Text() + "\n"); killAt != "" && strings.HasPrefix(lines.Text(), killAt) {
			check(t, syscall.Kill(int(out.Number(t, `rank 0 is process (\d+)`)), syscall.SIGKILL))
			killAt = ""
		}
	}
	if err := <-ended; err != nil {
		t.Fatalf("%+v: %v\n%s", j, err, out)
	}
	return out
}

// Output is what the ranks have printed.
type Output string

func (o Output) all(pattern string) (found []string) {
	for _, match := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(string(o), -1) {
		found = append(found, match[1])
	}
	return found
}

// Number returns what the pattern's group holds in its last match.
func (o Output) Number(t testing.TB, pattern string) float64 {
	t.Helper()
	found := o.all(pattern)
	if len(found) == 0 {
		t.Fatalf("nothing matches %q in:\n%s", pattern, o)
	}
	n, err := strconv.ParseFloat(found[len(found)-1], 64)
	check(t, err)
	return n
}

// Accuracy returns that of the final test, in percent.
func (o Output) Accuracy(t testing.TB) float64 {
	t.Helper()
	return o.Number(t, `^final test:.* accuracy ([\d.]+)%`)
}

// Hash returns that of the final state, which so many ranks must have printed alike.
func (o Output) Hash(t testing.TB, ranks int) string {
	t.Helper()
	hashes := o.all(fmt.Sprintf(`^rank \d+ of %d: .* hash (\w+)$`, ranks))
	if len(hashes) != ranks || slices.Min(hashes) != slices.Max(hashes) {
		t.Fatalf("want one hash from %d ranks, got %v in:\n%s", ranks, hashes, o)
	}
	return hashes[0]
}

// LossGap returns the largest difference between two runs' losses in the given steps.
func (o Output) LossGap(t testing.TB, other Output, first, last int) (gap float64) {
	t.Helper()
	for step := first; step <= last; step++ {
		pattern := fmt.Sprintf(`^step %d/.* loss ([\d.]+)`, step)
		gap = max(gap, math.Abs(o.Number(t, pattern)-other.Number(t, pattern)))
	}
	return gap
}
