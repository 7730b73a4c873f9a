package comm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

// holdings is what the process has of things that the collector does not free.
type holdings struct{ descriptors, sharedBytes, deviceBytes int }

// sharedBytes returns the shared memory that the process maps. Both ends of a link map each inbox.
func sharedBytes() (bytes int, _ error) {
	maps, err := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var from, to int
		if _, err := fmt.Sscanf(line, "%x-%x", &from, &to); err == nil && strings.Contains(line, "memfd:goccl ") {
			bytes += to - from
		}
	}
	return bytes, err
}

// held counts device memory on the emulator only: a real GPU has other users.
func held(t *testing.T, device bool) (h holdings) {
	t.Helper()
	files, err := os.ReadDir("/proc/self/fd")
	shared, mapsErr := sharedBytes()
	if err = errors.Join(err, mapsErr); err != nil {
		t.Fatal(err)
	}
	h.descriptors, h.sharedBytes = len(files), shared
	if device && cudatest.Require(t) {
		gpu, err := cuda.Open(0)
		if err != nil {
			t.Fatal(err)
		}
		free, total, err := gpu.MemInfo()
		if err != nil {
			t.Fatal(err)
		}
		h.deviceBytes = total - free
	}
	return h
}

func TestCloseReleasesEverything(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		jobs := append(variants(device, transports, nil, closeAtOnce), variants(device, transports, nil, deadlineInFlight, closedDuringCall)...)
		asGoroutines(t, jobs[:len(transports)]...) // the runtime and the driver keep what they open
		before, goroutines := held(t, device), goleak.IgnoreCurrent()
		asGoroutines(t, jobs...)
		goleak.VerifyNone(t, goroutines)
		if after := held(t, device); after.descriptors > before.descriptors || after.sharedBytes > before.sharedBytes || after.deviceBytes > before.deviceBytes {
			t.Errorf("the process held %+v, and now holds %+v", before, after)
		}
	})
}

// cycle allocates, reduces and frees.
func (r *rank) cycle(seed uint64) error {
	const count = 100_000
	return r.with(roomFor(4*count), func(w *workspace) error {
		return r.check(w, call{dataType: comm.TypeInt32, op: comm.Sum, count: count, seed: seed}, placement{sharedSrc: true, sharedDst: true})
	})
}

var allocCycles = scenario("alloc cycles", func(r *rank) error {
	count := func() (int, error) {
		files, err := os.ReadDir("/proc/self/fd")
		maps, mapsErr := os.ReadFile("/proc/self/maps")
		return len(files) + strings.Count(string(maps), "memfd:"), errors.Join(err, mapsErr)
	}
	const cycles, slack = 40, 8
	err := r.cycle(0)
	before, countErr := count()
	for seed := uint64(1); seed < cycles && err == nil; seed++ {
		err = r.cycle(seed)
	}
	time.Sleep(soon) // the peer's last notes
	if after, _ := count(); after > before+slack {
		err = errors.Join(err, fmt.Errorf("descriptors and mappings have grown from %d to %d", before, after))
	}
	return errors.Join(err, countErr)
})

func TestAllocCyclesLeakNothing(t *testing.T) {
	t.Run("host", func(t *testing.T) { asProcesses(t, 2, nil, job{Scenario: allocCycles, Ranks: 2}) })
	t.Run("emulated GPU each", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, 2, []string{"GOCCL_TEST_GPUS=2"}, job{Scenario: allocCycles, Ranks: 2, Device: true})
	})
}

func heapBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // earlier jobs may hang on finalizers and pools
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// sweep reduces every size up to a rank's buffer, which stays allocated until the test ends.
func sweep(t *testing.T, ranks, size int, device bool) (scratch holdings) {
	_, comms := local(t, ranks)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute) // the emulator is slow
	defer cancel()
	buffers := make([]comm.Buffer, ranks)
	together(t, comms, func(c *comm.Comm) (err error) {
		if buffers[c.Rank()] = comm.BFloat16(make([]uint16, size/2)); device {
			buffers[c.Rank()], err = comm.AllocDevice(c, size/2, comm.TypeBFloat16)
			t.Cleanup(func() { _ = comm.FreeDevice(buffers[c.Rank()]) })
		}
		return err
	})
	before, heap := held(t, device), heapBytes()
	together(t, comms, func(c *comm.Comm) (err error) {
		for count := size / 2; count > 0 && err == nil; count /= 16 {
			b := buffers[c.Rank()].Range(0, count)
			err = c.AllReduce(ctx, b, b, comm.Sum)
		}
		return err
	})
	after := held(t, device)
	// Both ends of a link map each inbox.
	host := (after.sharedBytes-before.sharedBytes)/2 + max(0, heapBytes()-heap)
	runtime.KeepAlive(buffers)
	return holdings{sharedBytes: host / ranks, deviceBytes: (after.deviceBytes - before.deviceBytes) / ranks}
}

func TestScratchIsBounded(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		shapes := [][2]int{{2, 96 << 20}, {16, 4 << 20}}
		if device {
			onEmulator(t)
			shapes = [][2]int{{2, 4 << 20}, {8, 1 << 20}}
		}
		for _, transport := range transports[:2] {
			for _, shape := range shapes {
				t.Run(fmt.Sprint(transport, shape), func(t *testing.T) {
					t.Setenv("GOCCL_TRANSPORT", transport)
					scratch := sweep(t, shape[0], shape[1], device)
					if most := max(scratch.sharedBytes, scratch.deviceBytes); most <= 0 || most > 64<<20 {
						t.Errorf("a rank has %d bytes of host and %d of device scratch", scratch.sharedBytes, scratch.deviceBytes)
					}
				})
			}
		}
	})
}
