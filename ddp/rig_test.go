package ddp_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/hostmem"
)

const jobLimit = 90 * time.Second

func TestMain(m *testing.M) {
	if text := os.Getenv(childVariable); text != "" {
		playChild(text)
		return
	}
	must(os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")) // ranks share a process and a GPU
	os.Exit(m.Run())
}

// must is for the rig's own steps, on whatever goroutine or process.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func get[T any](v T, err error) T {
	must(err)
	return v
}

// place is a rank's memory: the host's if gpu is nil.
type place struct {
	gpu    *cuda.Device
	stream cuda.Stream
}

func newPlace(onDevice bool) (p place) {
	if onDevice {
		get(cudatest.Setup())
		p.gpu = get(cuda.Open(0))
		p.stream = get(p.gpu.NewStream())
	}
	return p
}

// alloc's memory is never freed, which would wait for other ranks' kernels.
func (p place) alloc(count int, t comm.DataType) comm.Buffer {
	if p.gpu == nil {
		return comm.Bytes(hostmem.AsBytes(make([]uint64, count+1))[:count*t.Size()], t)
	}
	return comm.Device(get(p.gpu.Alloc(count*t.Size()+1)), count, t)
}

func (p place) write(b comm.Buffer, data []byte) {
	if b.OnDevice() {
		must(p.gpu.Write(cuda.Ptr(b.Pointer()), data, p.stream))
	}
	copy(b.Bytes(), data)
}

func (p place) read(b comm.Buffer) []byte {
	data := make([]byte, b.Len()*b.Type().Size())
	if b.OnDevice() {
		must(p.gpu.Read(data, cuda.Ptr(b.Pointer()), p.stream))
	}
	copy(data, b.Bytes())
	return data
}

func inDeviceMemory(t *testing.T) { cudatest.AddKernels(t, "scale") }

func inBothMemories(t *testing.T, test func(t *testing.T, onDevice bool)) {
	t.Run("host", func(t *testing.T) { test(t, false) })
	t.Run("device", func(t *testing.T) {
		inDeviceMemory(t)
		test(t, true)
	})
}

// onRanks plays a job of goroutines, each of which closes its communicator as it ends.
func onRanks(t *testing.T, n int, play func(ctx context.Context, c *comm.Comm) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), jobLimit)
	defer cancel()
	var ranks errgroup.Group
	failures := make([]error, n)
	for rank, c := range get(comm.InitAll(ctx, n)) {
		ranks.Go(func() error {
			defer c.Close()
			if err := play(ctx, c); err != nil {
				failures[rank] = fmt.Errorf("rank %d: %w", rank, err)
			}
			return failures[rank]
		})
	}
	if ranks.Wait() != nil {
		t.Fatal(errors.Join(failures...))
	}
}

func noUpdate() error { return nil }
