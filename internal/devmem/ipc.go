package devmem

import (
	"errors"
	"sync"

	"github.com/goccl/goccl/internal/cuda"
)

type openKey struct {
	device *cuda.Device
	handle cuda.IPCHandle
}

type opening struct {
	ptr   cuda.Ptr
	users int // zero while it is being closed
}

// All ranks and communicators of a process share one opening of a handle.
var (
	openMu sync.Mutex
	opened = map[openKey]*opening{}
)

// Open maps the region of another process that has this Handle. Like
// cuda.Device.CloseIPC, unmap may wait for all work on the device.
func Open(d *cuda.Device, handle cuda.IPCHandle) (_ cuda.Ptr, unmap func() error, _ error) {
	key := openKey{d, handle}
	openMu.Lock()
	defer openMu.Unlock()
	o := opened[key]
	if o == nil {
		ptr, err := d.OpenIPC(handle)
		if err != nil {
			return 0, nil, err
		}
		o = &opening{ptr: ptr}
		opened[key] = o
	} else if o.users == 0 {
		return 0, nil, errors.New("the allocation's last mapping is still being closed")
	}
	o.users++
	return o.ptr, func() error { return o.leave(key) }, nil
}

func (o *opening) leave(key openKey) error {
	openMu.Lock()
	defer openMu.Unlock()
	if o.users--; o.users > 0 {
		return nil
	}
	openMu.Unlock()
	err := key.device.CloseIPC(o.ptr)
	openMu.Lock()
	delete(opened, key)
	return err
}
