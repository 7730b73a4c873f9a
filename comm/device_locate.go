package comm

import (
	"fmt"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/engine"
)

// allocations are those that a batch's buffers were last found in.
type allocations struct {
	recent [4]cuda.Info
	oldest int
	frees  uint64 // devmem.Frees when they were found
}

// forget comes before a batch, unless trust says that what was found earlier
// will do. Asking the driver takes a lock that launches need too.
func (a *allocations) forget(trust bool) {
	if frees := devmem.Frees(); !trust || frees != a.frees {
		*a = allocations{frees: frees}
	}
}

func (a *allocations) find(b *Buffer) (_ *cuda.Info, err error) {
	for i := range a.recent {
		info := &a.recent[i]
		if offset := b.address - uintptr(info.Base); offset < uintptr(info.Size) && int(offset)+b.size() <= info.Size {
			return info, nil
		}
	}
	info := &a.recent[a.oldest]
	a.oldest = (a.oldest + 1) % len(a.recent)
	*info, err = cuda.PointerInfo(cuda.Ptr(b.address))
	return info, err
}

// memory describes a buffer that has passed checkDevice.
func (a *allocations) memory(b *Buffer) engine.Memory {
	m := engine.Memory{Ptr: cuda.Ptr(b.address), Bytes: b.size()}
	if b.count > 0 {
		if info, err := a.find(b); err == nil { // without it the buffer is staged
			m.Info = *info
		}
	}
	return m
}

// checkDevice vets a device buffer, since a kernel that strays destroys the CUDA context.
func (c *Comm) checkDevice(name string, b *Buffer) error {
	if b.count == 0 {
		return nil
	}
	info, err := c.gpu.allocations.find(b)
	if err != nil {
		return fmt.Errorf("%w: %s: %w", ErrArgument, name, err)
	}
	return c.checkAllocation(name, b, info)
}

func (c *Comm) checkAllocation(name string, b *Buffer, info *cuda.Info) error {
	anywhere, room := info.Host || info.Managed, info.Size-int(cuda.Ptr(b.address)-info.Base)
	switch ordinal := int(c.gpu.ordinal.Load()); {
	case !info.Mapped:
		return refuse(fmt.Sprintf("%s at %#x is reserved, but has no memory behind it", name, b.address))
	case b.address%uintptr(b.Type().Size()) != 0:
		return refuse(fmt.Sprintf("%s at %#x is not aligned for %v", name, b.address, b.Type()))
	case info.Size > 0 && b.size() > room:
		return refuse(fmt.Sprintf("%s has %d bytes, but its allocation ends after %d", name, b.size(), room))
	case !anywhere && ordinal >= 0 && info.Ordinal != ordinal:
		return refuse(fmt.Sprintf("%s is on GPU %d, but rank %d uses GPU %d; see WithDevice", name, info.Ordinal, c.rank, ordinal))
	case !anywhere && ordinal < 0:
		c.gpu.ordinal.CompareAndSwap(-1, int64(info.Ordinal))
	}
	return nil
}
