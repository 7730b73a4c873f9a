package comm_test

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
)

// memory is bytes of host or device memory that a test can fill and read.
type memory struct {
	host []byte
	ptr  cuda.Ptr
	*workspace
}

// workspace is a rank's memory of both origins.
type workspace struct {
	ordinary, shared memory
	gpu              *cuda.Device
	stream           cuda.Stream
}

// with runs f on a workspace. Freeing device memory waits for every rank's
// kernels, so they meet first.
func (r *rank) with(size int, f func(*workspace) error) (err error) {
	w := new(workspace)
	w.ordinary.workspace, w.shared.workspace = w, w
	if !r.Device {
		w.ordinary.host = make([]byte, size)
		if w.shared.host, err = comm.Alloc[byte](r.Comm, size); err != nil {
			return err
		}
		return errors.Join(f(w), comm.Free(w.shared.host))
	}
	shared, err := comm.AllocDevice(r.Comm, size, comm.TypeUint8)
	if err != nil {
		return err
	}
	w.shared.ptr = cuda.Ptr(shared.Pointer())
	info, err := cuda.PointerInfo(w.shared.ptr)
	if err != nil {
		return err
	}
	if w.gpu, err = cuda.Open(info.Ordinal); err != nil {
		return err
	}
	if w.stream, err = w.gpu.NewStream(); err != nil {
		return err
	}
	if w.ordinary.ptr, err = w.gpu.Alloc(size); err != nil {
		return err
	}
	if err = f(w); err == nil && r.Err() == nil {
		err = r.Barrier(r.ctx)
	}
	if err != nil {
		return err
	}
	return errors.Join(w.gpu.DestroyStream(w.stream), w.gpu.Free(w.ordinary.ptr), comm.FreeDevice(shared))
}

func (w *workspace) pick(shared bool) memory {
	if shared {
		return w.shared
	}
	return w.ordinary
}

func (m memory) buffer(offset, count int, t comm.DataType) comm.Buffer {
	if m.gpu != nil {
		return comm.Device(m.ptr+cuda.Ptr(offset), count, t)
	}
	return comm.Bytes(m.host[offset:][:count*t.Size()], t)
}

func (m memory) write(offset int, data []byte) error {
	if m.gpu != nil {
		return m.gpu.Write(m.ptr+cuda.Ptr(offset), data, m.stream)
	}
	copy(m.host[offset:], data)
	return nil
}

func (m memory) expect(what string, offset int, want []byte) error {
	got := make([]byte, len(want))
	if m.gpu == nil {
		copy(got, m.host[offset:])
	} else if err := m.gpu.Read(got, m.ptr+cuda.Ptr(offset), m.stream); err != nil {
		return err
	}
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	end := min(len(got), at+16)
	return fmt.Errorf("%s differs from byte %d of %d: got %x, want %x", what, at, len(got), got[at:end], want[at:end])
}
