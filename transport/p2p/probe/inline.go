package probe

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels/gpu"
)

// inline is the runner in this process.
type inline struct {
	device   *cuda.Device
	kernel   cuda.Function
	stream   cuda.Stream
	mappings []*cuda.Shared
	running  bool // a kernel was left behind
}

func (p Prober) runInline(ctx context.Context, target *os.File, seed uint64) (err error) {
	r := &inline{device: p.Device, kernel: p.Kernel}
	if r.kernel == 0 {
		if r.kernel, err = loadKernel(p.Device); err != nil {
			return err
		}
	}
	if r.stream, err = p.Device.NewStream(); err != nil {
		return err
	}
	err = (&trial{Prober: p, runner: r, overdue: func() {}}).run(ctx, target, seed)
	if !r.running {
		return errors.Join(err, r.close())
	}
	// The memory of a kernel that is stuck must stay mapped.
	go func() {
		if within(context.Background(), stageLimit, r.await) == nil {
			_ = r.close() // the probe's own error says more
		}
	}()
	if broken, ok := errors.AsType[BrokenError](err); ok {
		return broken + ", and remains in this process"
	}
	return err
}

func loadKernel(d *cuda.Device) (cuda.Function, error) {
	image, err := gpu.Image()
	if err != nil {
		return 0, err
	}
	module, err := d.Load(image)
	if err != nil {
		return 0, err
	}
	return d.Function(module, gpu.TransferKernel)
}

func (r *inline) Import(_ context.Context, file *os.File, size int) (cuda.Ptr, error) {
	memory, err := r.device.Import(int(file.Fd()), size)
	if err != nil {
		return 0, err
	}
	r.mappings = append(r.mappings, memory)
	return memory.Ptr, nil
}

func (r *inline) Run(ctx context.Context, blocks, threads, sharedBytes int, args []byte) error {
	if err := r.device.Launch(r.kernel, blocks, threads, sharedBytes, r.stream, args); err != nil {
		return err
	}
	err := r.await(ctx)
	r.running = err != nil && ctx.Err() != nil
	return err
}

func (r *inline) await(ctx context.Context) error {
	for nap := 50 * time.Microsecond; ctx.Err() == nil; nap = min(2*nap, 2*time.Millisecond) {
		if idle, err := r.device.Query(r.stream); idle || err != nil {
			return err
		}
		time.Sleep(nap)
	}
	return context.Cause(ctx)
}

func (r *inline) Unmap(context.Context) (err error) {
	for _, memory := range r.mappings {
		err = errors.Join(err, memory.Close())
	}
	r.mappings = nil
	return err
}

func (r *inline) close() error {
	return errors.Join(r.Unmap(context.Background()), r.device.DestroyStream(r.stream))
}
