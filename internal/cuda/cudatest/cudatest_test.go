package cudatest

import (
	"embed"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels/gpu"
)

//go:embed testdata
var testdata embed.FS

// probeVariable names the kernel that a child process runs in place of the tests.
const probeVariable = "GOCCL_TEST_PROBE"

const probeBlocks = 4

func TestMain(m *testing.M) {
	Kernels = get(fs.Sub(testdata, "testdata"))
	if name := os.Getenv(probeVariable); name != "" {
		get(Setup())
		os.Exit(probe(name))
	}
	m.Run()
}

func get[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func requireEmulator(t *testing.T) {
	if !Require(t) {
		t.Skip("the emulator is not in use beside a real GPU")
	}
}

// probe runs a kernel and returns its first word.
func probe(name string) int {
	d := get(cuda.Open(0))
	f := get(d.Function(get(d.Load([]byte("ignored"))), name))
	p, word := get(d.Alloc(8)), make([]byte, 4)
	args := binary.LittleEndian.AppendUint64(nil, uint64(p))
	err := errors.Join(d.FillAsync(p, 0, 8, 0), d.Launch(f, probeBlocks, 128, 4, 0, args), d.Read(word, p, 0), d.Free(p))
	return int(get(binary.LittleEndian.Uint32(word), err))
}

func TestKernels(t *testing.T) {
	requireEmulator(t)
	// Half of the blocks run the first thread last, after the two others.
	for name, want := range map[string]int{"with_barrier": 0, "without_barrier": probeBlocks, "meet": 3 * probeBlocks} {
		if got := probe(name); got != want {
			t.Errorf("%s counted %d threads, want %d", name, got, want)
		}
	}
}

func TestFailuresAreLoud(t *testing.T) {
	requireEmulator(t)
	for _, c := range []struct{ kernel, setting, want string }{
		{"return_early", "GOCCL_TEST_GPUS=1", "thread 1 has returned"},
		{"split_barrier", "GOCCL_TEST_GPUS=1", "thread 1 waits at probes.cu:"},
		{"with_barrier", "GOCCL_TEST_REQUIRE_GPU=1", "GOCCL_TEST_REQUIRE_GPU is set"},
		{"with_barrier", "GOCCL_TEST_CACHE=" + sharedDir(t), "not a private directory"},
	} {
		child := exec.CommandContext(t.Context(), get(os.Executable()))
		child.Dir = t.TempDir() // for a core file
		child.Env = append(os.Environ(), probeVariable+"="+c.kernel, c.setting)
		if output, err := child.CombinedOutput(); err == nil || !strings.Contains(string(output), c.want) {
			t.Errorf("%s with %s: %v, want a failure with %q\n%s", c.kernel, c.setting, err, c.want, output)
		}
	}
}

func sharedDir(t *testing.T) string {
	dir := t.TempDir()
	return get(dir, os.Chmod(dir, 0o777))
}

func TestBuildCache(t *testing.T) {
	requireEmulator(t)
	cache := t.TempDir()
	build := func(header string) (string, error) {
		source := fstest.MapFS{"a.cu": {Data: []byte(`#include "a.cuh"`)}, "a.cuh": {Data: []byte(header)}}
		return compile(cache, source, "*.cu", "-c", "-x", "c++")
	}
	var builders errgroup.Group
	for range 4 {
		builders.Go(func() error { _, err := build("int a;"); return err })
	}
	if err := builders.Wait(); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if _, err := build("#error changed"); err == nil || !strings.Contains(err.Error(), "#error changed") || errors.Is(err, cuda.ErrNoDriver) {
			t.Errorf("got %v, want the compiler's message", err)
		}
	}
	t.Setenv("PATH", t.TempDir())
	if _, err := build("int a;"); err != nil {
		t.Errorf("a cached build needs the compiler: %v", err)
	}
	if _, err := build("int b;"); !errors.Is(err, cuda.ErrNoDriver) {
		t.Errorf("without a compiler got %v, want ErrNoDriver", err)
	}
}

func TestProjectKernelsBuild(t *testing.T) {
	requireEmulator(t)
	if _, err := buildEmulator(gpu.Source); err != nil {
		t.Fatal(err)
	}
}
