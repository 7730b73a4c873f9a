package comm_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

const (
	lentCount = 1 << 19 // of int32, for which buffers are offered
	lentSkip  = 4096    // bytes of an allocation before the registered range
)

var (
	lentRoom = roomFor(4 * lentCount)
	// A real GPU ignores this, and runs under MPS if its daemon does.
	emulatedMPS = []string{"GOCCL_TEST_MPS=1"}
)

// carried returns the payload that the rank's links have carried so far.
func (r *rank) carried() (v volume, err error) {
	links, err := r.Traffic(r.ctx, r.Device)
	for _, l := range links {
		v = volume{v.read + l.Read, v.written + l.Written}
	}
	return v, err
}

// sumsAt checks an AllReduce in the memory at ptr, and whether it went zero-copy.
// Then the steps that lend and land move nothing, so the links carry as little
// as for the memory of AllocDevice, and otherwise more.
func (r *rank) sumsAt(w *workspace, ptr cuda.Ptr, zeroCopy bool) error {
	there := *w
	there.ordinary.ptr = ptr
	var moved [2]uint64
	for i, p := range []placement{{sharedSrc: true, sharedDst: true}, {queued: r.Seed%4 < 2}} {
		r.Seed++
		before, err := r.carried()
		if err = errors.Join(err, r.check(&there, call{comm.TypeInt32, comm.Sum, lentCount, r.Seed, false}, p)); err != nil {
			return err
		}
		after, err := r.carried()
		if moved[i] = after.read + after.written - before.read - before.written; err != nil {
			return err
		}
	}
	// Processes that take turns on a GPU stage everything.
	if moved[1] == moved[0] != (zeroCopy || r.Gated()) {
		return fmt.Errorf("the links carried %d bytes, and %d for AllocDevice; want zero-copy: %v", moved[1], moved[0], zeroCopy)
	}
	return nil
}

func (r *rank) register(ptr cuda.Ptr, size int) (*comm.Registration, error) {
	reg, err := comm.Register(r.Comm, comm.Device(ptr, size, comm.TypeUint8))
	if err == nil && !reg.ZeroCopy() {
		err = errors.New("the driver cannot export the memory")
	}
	return reg, err
}

// steps runs until one fails. The ranks meet after each, as freeing waits for every rank's kernels.
func (r *rank) steps(steps ...func() error) error {
	for i, step := range steps {
		err := step()
		if err == nil {
			err = r.Barrier(r.ctx)
		}
		if err != nil {
			return fmt.Errorf("step %d: %w", i, err)
		}
	}
	return nil
}

var registersRanges = scenario("registers ranges", func(r *rank) error {
	return r.with(lentRoom, func(w *workspace) error {
		var first, second *comm.Registration
		base, err := w.gpu.Alloc(lentSkip + 2*lentRoom)
		a, b := base+lentSkip, base+lentSkip+cuda.Ptr(lentRoom)
		return r.steps(
			func() error { return err },
			func() error { return r.sumsAt(w, a, false) },
			func() (err error) { first, err = r.register(a, lentRoom); return err },
			func() error { return errors.Join(r.sumsAt(w, a, true), r.sumsAt(w, b, false)) },
			func() (err error) { second, err = r.register(b, lentRoom); return err },
			func() error { return errors.Join(first.Deregister(), first.Deregister()) },
			func() error { return errors.Join(r.sumsAt(w, a, false), r.sumsAt(w, b, true)) },
			func() error { return second.Deregister() },
			func() error { return r.sumsAt(w, b, false) },
			func() (err error) { first, err = r.register(a, lentRoom); return err },
			func() error { return r.sumsAt(w, a, true) },
			func() error { return first.Deregister() },
			func() error { return w.gpu.Free(base) },
		)
	})
})

var registersVirtual = scenario("registers virtual memory", func(r *rank) error {
	return r.with(lentRoom, func(w *workspace) error {
		var reg *comm.Registration
		mapping, err := w.gpu.NewShared(lentSkip + lentRoom)
		return r.steps(
			func() error { return err },
			func() error { return r.sumsAt(w, mapping.Ptr+lentSkip, false) },
			func() (err error) { reg, err = r.register(mapping.Ptr+lentSkip, lentRoom); return err },
			func() error { return r.sumsAt(w, mapping.Ptr+lentSkip, true) },
			func() error { return reg.Deregister() },
			func() error { return r.sumsAt(w, mapping.Ptr+lentSkip, false) },
			func() error { return mapping.Close() },
		)
	})
})

var freesUnseen = scenario("frees registered memory", func(r *rank) error {
	return r.with(lentRoom, func(w *workspace) error {
		var stale, fresh *comm.Registration
		ptr, err := w.gpu.Alloc(lentRoom)
		return r.steps(
			func() error { return err },
			func() (err error) { stale, err = r.register(ptr, lentRoom); return err },
			func() error { return r.sumsAt(w, ptr, true) },
			func() (err error) { // as a rule, the address comes back
				if err = w.gpu.Free(ptr); err == nil {
					ptr, err = w.gpu.Alloc(lentRoom)
				}
				return err
			},
			func() error { return r.sumsAt(w, ptr, false) },
			func() (err error) { fresh, err = r.register(ptr, lentRoom); return err },
			func() error { return stale.Deregister() },
			func() error { return r.sumsAt(w, ptr, true) },
			func() error { return fresh.Deregister() },
			func() error { return w.gpu.Free(ptr) },
		)
	})
})

// Rank 0 swaps one registration for another while the others' kernels wait for it.
var deregistersLate = scenario("deregisters late", func(r *rank) error {
	return r.with(lentRoom, func(w *workspace) error {
		var old, next *comm.Registration
		ptr, err := w.gpu.Alloc(lentRoom)
		return r.steps(
			func() error { return err },
			func() (err error) { old, err = r.register(ptr, lentRoom); return err },
			func() (err error) { next, err = r.register(w.ordinary.ptr, lentRoom); return err },
			func() error { return r.sumsAt(w, ptr, true) },
			func() (err error) {
				if r.Rank() == 0 {
					time.Sleep(3 * soon)
					err = old.Deregister()
				}
				return errors.Join(err, r.check(w, call{comm.TypeInt32, comm.Sum, lentCount, r.Seed, false}, placement{}))
			},
			func() error { return errors.Join(old.Deregister(), next.Deregister()) },
			func() error { return w.gpu.Free(ptr) },
		)
	})
})

func emulatedMappings() int {
	maps, _ := os.ReadFile("/proc/self/maps") // without it the counts fail
	return bytes.Count(maps, []byte("memfd:emulated-gpu"))
}

// The second time, rank 0 deregisters while its peer is frozen.
var peersLetGo = scenario("peers let go", func(r *rank) error {
	return r.with(lentRoom, func(w *workspace) error {
		var reg *comm.Registration
		var mapped int
		pid := []int{r.Rank() * os.Getpid()}
		use := func() (err error) {
			if reg, err = r.register(w.ordinary.ptr, lentRoom); err == nil {
				err = r.sumsAt(w, w.ordinary.ptr, true)
			}
			mapped = emulatedMappings()
			return err
		}
		return r.steps(
			func() error { return r.AllReduce(r.ctx, comm.Slice(pid), comm.Slice(pid), comm.Max) },
			use,
			func() error { return reg.Deregister() },
			func() error {
				if emulated, _ := cudatest.Setup(); emulated && emulatedMappings() != mapped-1 {
					return fmt.Errorf("%d mappings are left of %d", emulatedMappings(), mapped)
				}
				return nil
			},
			use,
			func() error {
				if r.Rank() != 0 {
					return nil
				}
				return errors.Join(syscall.Kill(pid[0], syscall.SIGSTOP), reg.Deregister(), syscall.Kill(pid[0], syscall.SIGCONT))
			},
			func() error { return reg.Deregister() },
			func() error { return r.check(w, call{comm.TypeInt32, comm.Sum, lentCount, r.Seed, false}, placement{}) },
		)
	})
})

var closesRegistered = scenario("closes while registered", func(r *rank) error {
	return r.with(lentRoom, func(w *workspace) error {
		reg, err := r.register(w.ordinary.ptr, lentRoom)
		return errors.Join(err, r.sumsAt(w, w.ordinary.ptr, true), r.Close(), reg.Deregister())
	})
})

func lending(ranks int, names ...string) (jobs []job) {
	for _, name := range names {
		jobs = append(jobs, job{Scenario: name, Ranks: ranks, Device: true, Env: settings{"NCCL_ALGO": "TwoShot", "NCCL_PROTO": "Simple"}})
	}
	return jobs
}

func TestRegisterBetweenProcesses(t *testing.T) {
	asProcesses(t, 2, emulatedMPS, lending(2, registersRanges, registersVirtual, freesUnseen, deregistersLate, peersLetGo, closesRegistered)...)
}

// Both ranks of a process open each of the other's handles.
func TestRegisterWithTwoRanksInEachProcess(t *testing.T) {
	asProcesses(t, 2, emulatedMPS, lending(4, registersRanges, deregistersLate)...)
}

func TestRegisterWithAGPUEach(t *testing.T) {
	onEmulator(t)
	asProcesses(t, 2, []string{"GOCCL_TEST_GPUS=4"}, lending(4, registersRanges, registersVirtual)...)
}

var registersAnything = scenario("registers anything", func(r *rank) error {
	return r.with(4096, func(w *workspace) error {
		host, err := comm.Alloc[byte](r.Comm, 4096)
		if err != nil {
			return err
		}
		pinned, err := w.gpu.Pin(host)
		buffers := []comm.Buffer{w.shared.buffer(8, 8, comm.TypeInt8), comm.Slice(host), comm.Device(pinned, 8, comm.TypeInt8), w.ordinary.buffer(0, 0, comm.TypeInt8)}
		for i, b := range buffers {
			if reg, failure := comm.Register(r.Comm, b); failure != nil || reg.ZeroCopy() != (i == 0) || reg.Deregister() != nil {
				err = errors.Join(err, failure, fmt.Errorf("buffer %d: zero-copy: %v", i, reg.ZeroCopy()))
			}
		}
		for why, b := range map[string]comm.Buffer{
			"allocation ends": w.ordinary.buffer(0, 1<<30, comm.TypeInt8),
			"not CUDA memory": comm.Device(uintptr(4096), 1, comm.TypeInt8),
			"count of -1":     w.ordinary.buffer(0, -1, comm.TypeInt8),
			"zero Buffer":     {},
		} {
			if _, got := comm.Register(r.Comm, b); !errors.Is(got, comm.ErrArgument) || !strings.Contains(got.Error(), why) {
				err = errors.Join(err, fmt.Errorf("want %q, got: %w", why, got))
			}
		}
		return errors.Join(err, w.gpu.Unpin(host), comm.Free(host))
	})
})

func TestRegisterStagesOrRefusesTheRest(t *testing.T) {
	asGoroutines(t, lending(1, registersAnything)...)
}
