package ddp

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
)

//go:generate ../internal/cuda/ptx.sh scale

//go:embed scale.ptx
var scalePTX []byte

// scaleArgs is Args of scale.cu.
type scaleArgs struct {
	dst, src                 uintptr
	count                    int
	factor                   float64
	dstType, srcType, add, _ uint32
}

// kernelTypes is the enum of scale.cu.
var kernelTypes = []comm.DataType{comm.TypeFloat16, comm.TypeBFloat16, comm.TypeFloat32, comm.TypeFloat64}

// deviceMemory packs on the caller's stream, and communicates on one of its own.
type deviceMemory struct {
	hostMemory  // for state in host memory
	gpu         *cuda.Device
	kernel      cuda.Function
	caller, own cuda.Stream
	packed      cuda.Event
	buffers     []comm.Buffer
	args        [1]scaleArgs
}

var scaleKernels = struct {
	sync.Mutex
	of map[*cuda.Device]cuda.Function
}{of: map[*cuda.Device]cuda.Function{}}

func loadScale(gpu *cuda.Device) (f cuda.Function, err error) {
	scaleKernels.Lock()
	defer scaleKernels.Unlock()
	if f = scaleKernels.of[gpu]; f != 0 {
		return f, nil
	}
	module, err := gpu.Load(scalePTX)
	if err == nil {
		f, err = gpu.Function(module, "ddp_scale")
	}
	scaleKernels.of[gpu] = f
	return f, err
}

// openDevice returns once the caller's stream is idle.
func openDevice(params []Param, o *options) (*deviceMemory, error) {
	ordinal, err := locate(params)
	if err != nil {
		return nil, err
	}
	d := &deviceMemory{caller: cuda.Stream(o.stream)}
	if d.gpu, err = cuda.Open(ordinal); err == nil {
		d.kernel, err = loadScale(d.gpu)
	}
	if err == nil {
		err = d.gpu.Sync(d.caller)
	}
	if err == nil {
		d.own, err = d.gpu.NewStream()
	}
	if err != nil {
		return nil, onGPU(err)
	}
	if d.packed, err = d.gpu.NewEvent(); err != nil {
		return nil, onGPU(errors.Join(err, d.gpu.DestroyStream(d.own)))
	}
	return d, nil
}

// locate returns the GPU of the tensors, and vets them: a kernel that strays destroys the CUDA context.
func locate(params []Param) (ordinal int, err error) {
	ordinal = -1
	for i, p := range params {
		for _, b := range []named{{p.Value, "parameter", i}, {p.Grad, "gradient", i}} {
			if b.Len() == 0 {
				continue
			}
			info, err := cuda.PointerInfo(cuda.Ptr(b.Pointer()))
			switch {
			case err != nil:
				return 0, fmt.Errorf("%w: %w", refuse("%v", b), err)
			case !info.Mapped || info.Size > 0 && int(b.Pointer()-uintptr(info.Base))+bytesOf(b.Buffer) > info.Size:
				return 0, refuse("%v goes beyond its allocation", b)
			case b.Pointer()%uintptr(b.Type().Size()) != 0:
				return 0, refuse("%v is not aligned for %v", b, b.Type())
			case ordinal >= 0 && info.Ordinal != ordinal:
				return 0, refuse("%v is on GPU %d, and the tensors before it are on GPU %d", b, info.Ordinal, ordinal)
			}
			ordinal = info.Ordinal
		}
	}
	return ordinal, nil
}

func onGPU(err error) error {
	if err != nil {
		return fmt.Errorf("goccl: ddp: %w", err)
	}
	return nil
}

func (*deviceMemory) bucketBytes() int { return 25 << 20 }

func (d *deviceMemory) alloc(_ *comm.Comm, bytes int) (comm.Buffer, error) {
	region, err := devmem.Alloc(d.gpu, bytes) // the communicator may not know its GPU yet
	if err != nil {
		return comm.Buffer{}, onGPU(err)
	}
	b := comm.Device(region.Ptr, bytes, comm.TypeUint8)
	d.buffers = append(d.buffers, b)
	return b, onGPU(d.gpu.FillAsync(cuda.Ptr(b.Pointer()), 0, bytes, d.caller))
}

func (d *deviceMemory) scale(dst, src comm.Buffer, factor float64, add bool) error {
	const threads, blocksPerSM = 256, 8
	if src.Len() == 0 {
		return nil
	}
	d.args[0] = scaleArgs{
		dst: dst.Pointer(), src: src.Pointer(), count: src.Len(), factor: factor,
		dstType: uint32(slices.Index(kernelTypes, dst.Type())), srcType: uint32(slices.Index(kernelTypes, src.Type())),
	}
	if add {
		d.args[0].add = 1
	}
	blocks := min((src.Len()+threads-1)/threads, blocksPerSM*d.gpu.SMs)
	return onGPU(d.gpu.Launch(d.kernel, blocks, threads, 0, d.caller, hostmem.AsBytes(d.args[:])))
}

func (d *deviceMemory) start(ctx context.Context, c *comm.Comm, call comm.Call) error {
	if err := errors.Join(d.gpu.Record(d.packed, d.caller), d.gpu.WaitEvent(d.own, d.packed)); err != nil {
		return onGPU(err)
	}
	return c.Stream(uintptr(d.own)).Enqueue(ctx, call)
}

// wait blocks the host, since only then is it known that the optimiser may run.
func (d *deviceMemory) wait(ctx context.Context, c *comm.Comm) error {
	return c.Stream(uintptr(d.own)).Wait(ctx)
}

func (d *deviceMemory) save(b comm.Buffer, to []byte) error {
	if !b.OnDevice() {
		return d.hostMemory.save(b, to)
	}
	return onGPU(d.gpu.Read(to, cuda.Ptr(b.Pointer()), d.caller))
}

func (d *deviceMemory) restore(b comm.Buffer, from []byte) error {
	if !b.OnDevice() {
		return d.hostMemory.restore(b, from)
	}
	return onGPU(d.gpu.Write(cuda.Ptr(b.Pointer()), from, d.caller))
}

func (d *deviceMemory) close() error {
	// The last update may still be reading the buckets.
	err := onGPU(errors.Join(d.gpu.Sync(d.caller), d.gpu.DestroyEvent(d.packed), d.gpu.DestroyStream(d.own)))
	for _, b := range d.buffers {
		err = errors.Join(err, comm.FreeDevice(b))
	}
	return err
}
