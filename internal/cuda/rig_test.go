package cuda_test

import (
	"bytes"
	"embed"
	"encoding/binary"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

//go:embed testdata
var testdata embed.FS

func TestMain(m *testing.M) {
	cudatest.Kernels = get(fs.Sub(testdata, "testdata"))
	m.Run()
}

// get unwraps a result that the test cannot go on without.
func get[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

const childVariable = "GOCCL_TEST_CHILD"

func isChild() bool { return os.Getenv(childVariable) != "" }

// rerun runs the calling test again in a process of its own, where isChild holds.
func rerun(t *testing.T, files []*os.File, env ...string) {
	t.Helper()
	child := exec.CommandContext(t.Context(), get(os.Executable()), "-test.v", "-test.timeout=1m",
		"-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	child.Env = append(append(os.Environ(), childVariable+"=1", "GORACE=atexit_sleep_ms=0"), env...)
	child.ExtraFiles = files
	if output, err := child.CombinedOutput(); err != nil || !bytes.Contains(output, []byte("--- PASS: "+t.Name()+" ")) {
		t.Fatalf("child: %v\n%s", err, output)
	}
}

// A rig is device 0 with a stream. What it hands out is released after the test.
type rig struct {
	*cuda.Device
	t        testing.TB
	stream   cuda.Stream
	emulated bool
}

func newRig(t testing.TB) *rig {
	r := &rig{t: t, emulated: cudatest.Require(t)}
	r.Device = get(cuda.Open(0))
	r.stream = r.newStream()
	return r
}

func (r *rig) newStream() cuda.Stream {
	s := get(r.NewStream())
	r.t.Cleanup(func() { check(r.t, r.DestroyStream(s)) })
	return s
}

func (r *rig) newEvent() cuda.Event {
	e := get(r.NewEvent())
	r.t.Cleanup(func() { check(r.t, r.DestroyEvent(e)) })
	return e
}

func (r *rig) zeros(bytes int) cuda.Ptr {
	p := get(r.Alloc(bytes))
	r.t.Cleanup(func() { check(r.t, r.Free(p)) })
	check(r.t, r.Write(p, make([]byte, bytes), r.stream))
	return p
}

func (r *rig) newShared(bytes int) *cuda.Shared {
	if !r.VMM {
		r.t.Skip("the device has no virtual memory management")
	}
	s := get(r.NewShared(bytes))
	r.t.Cleanup(func() { check(r.t, s.Close()) })
	return s
}

// flag returns a word of pinned memory, as the host and as the device see it.
func (r *rig) flag() (*atomic.Uint64, cuda.Ptr) {
	page := get(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
	p := get(r.Pin(page))
	r.t.Cleanup(func() {
		check(r.t, r.Unpin(page))
		check(r.t, unix.Munmap(page))
	})
	return (*atomic.Uint64)(unsafe.Pointer(&page[0])), p
}

// hold blocks s until release is called or the test ends, and at most ten
// seconds. Cleanups wait for the device, so a test allocates all it needs first.
func (r *rig) hold(s cuda.Stream) (release func()) {
	gate, p := r.flag()
	release = func() { gate.Store(1) }
	limit := time.AfterFunc(10*time.Second, release)
	r.t.Cleanup(func() {
		if !limit.Stop() {
			r.t.Error("a call blocked behind a held stream")
		}
		release()
	})
	check(r.t, r.Batch(s, []cuda.StreamOp{cuda.WaitAtLeast32(p, 1)}))
	return release
}

func (r *rig) wantBusy(s cuda.Stream) {
	r.t.Helper()
	time.Sleep(20 * time.Millisecond)
	if get(r.Query(s)) {
		r.t.Error("the stream did not wait")
	}
}

// wantWords checks that each of count words at p equals want.
func (r *rig) wantWords(p cuda.Ptr, count int, want uint32) {
	r.t.Helper()
	got := make([]byte, 4*count)
	check(r.t, r.Read(got, p, r.stream))
	for i := range count {
		if word := binary.LittleEndian.Uint32(got[4*i:]); word != want {
			r.t.Fatalf("word %d is %#x, want %#x", i, word, want)
		}
	}
}

func (r *rig) module() cuda.Module { return get(r.Load(get(testdata.ReadFile("testdata/add.ptx")))) }

func (r *rig) addKernel() cuda.Function { return get(r.Function(r.module(), "add")) }

func (r *rig) launchAdd(f cuda.Function, s cuda.Stream, words cuda.Ptr, count, addend uint32) error {
	var args [16]byte
	binary.LittleEndian.PutUint64(args[:], uint64(words))
	binary.LittleEndian.PutUint32(args[8:], count)
	binary.LittleEndian.PutUint32(args[12:], addend)
	return r.Launch(f, 2, 64, 0, s, args[:])
}
