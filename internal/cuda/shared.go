package cuda

import (
	"errors"
	"fmt"
	"math"
	"syscall"
)

// Shared is device memory that other processes can map. It lives until every
// process has closed its mapping and its descriptors, or has died.
type Shared struct {
	Ptr  Ptr
	Size int

	device   *Device
	handle   uint64
	closed   bool
	retained bool // the mapping is someone else's
}

// NewShared returns at least the given number of bytes, of undefined content,
// which d can read and write.
func (d *Device) NewShared(bytes int) (*Shared, error) {
	prop := allocationProp{kind: allocationPinned, handleTypes: handlePosixFD, location: d.location(), forRDMA: d.vmmForRDMA}
	var granule int
	if err := d.call(cuMemGetAllocationGranularity, ref(&granule), ref(&prop), val(granularityMinimum)); err != nil {
		return nil, err
	}
	if bytes <= 0 || bytes > math.MaxInt-granule {
		return nil, badSize(bytes)
	}
	size := (bytes + granule - 1) / granule * granule
	var handle uint64
	if err := d.call(cuMemCreate, ref(&handle), val(size), ref(&prop), val(0)); err != nil {
		return nil, err
	}
	return d.mapShared(handle, size)
}

// Import maps for d the Shared that fd was exported from; size is its Size.
// The caller keeps fd, and may close it at once.
func (d *Device) Import(fd, size int) (*Shared, error) {
	if size <= 0 {
		return nil, badSize(size)
	}
	var handle uint64
	if err := d.call(cuMemImportFromShareableHandle, ref(&handle), val(fd), val(handlePosixFD)); err != nil {
		return nil, err
	}
	return d.mapShared(handle, size)
}

// Retain returns the mapping of virtual memory that holds p, if it can be
// exported. Close leaves it mapped.
func (d *Device) Retain(p Ptr) (*Shared, error) {
	s := &Shared{device: d, retained: true}
	if err := d.call(cuMemRetainAllocationHandle, ref(&s.handle), val(p)); err != nil {
		return nil, err
	}
	fd, err := s.Export()
	if err == nil {
		err = errors.Join(syscall.Close(fd), d.call(cuMemGetAddressRange, ref(&s.Ptr), ref(&s.Size), val(p)))
	}
	if err != nil {
		return nil, errors.Join(err, s.release())
	}
	return s, nil
}

// mapShared takes over handle, also when it fails.
func (d *Device) mapShared(handle uint64, size int) (*Shared, error) {
	s := &Shared{Size: size, device: d, handle: handle}
	if err := d.call(cuMemAddressReserve, ref(&s.Ptr), val(size), val(0), val(0), val(0)); err != nil {
		return nil, errors.Join(err, s.release())
	}
	if err := d.call(cuMemMap, val(s.Ptr), val(size), val(0), val(handle), val(0)); err != nil {
		return nil, errors.Join(err, s.unreserve(), s.release())
	}
	if err := s.Grant(d); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (d *Device) location() location { return location{kind: locationDevice, id: d.handle} }

var errSharedClosed = errors.New("cuda: shared memory is closed")

// Export returns a new close-on-exec descriptor for Import. The caller closes it.
func (s *Shared) Export() (fd int, err error) {
	if s.closed {
		return -1, errSharedClosed
	}
	return export(func(fd *int32) error {
		return s.device.call(cuMemExportToShareableHandle, ref(fd), val(s.handle), val(handlePosixFD), val(0))
	})
}

// ExportDMABuf returns a new close-on-exec dma-buf for whole host pages of device
// memory. The caller closes it.
func (d *Device) ExportDMABuf(p Ptr, bytes int) (fd int, err error) {
	if !d.DMABuf {
		return -1, errors.New("the GPU's driver does not offer it")
	}
	return export(func(fd *int32) error {
		return d.call(cuMemGetHandleForAddressRange, ref(fd), val(p), val(bytes), val(handleDMABuf), val(0))
	})
}

func export(call func(fd *int32) error) (int, error) {
	// A child forked before the flag is set would keep the memory alive.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	var exported int32
	if err := call(&exported); err != nil {
		return -1, err
	}
	syscall.CloseOnExec(int(exported))
	return int(exported), nil
}

// Grant lets peer, a device of this process, read and write the memory at s.Ptr.
func (s *Shared) Grant(peer *Device) error {
	if s.closed {
		return errSharedClosed
	}
	access := accessDesc{location: peer.location(), flags: accessReadWrite}
	if err := s.device.callBetweenLaunches(cuMemSetAccess, val(s.Ptr), val(s.Size), ref(&access), val(1)); err != nil {
		return fmt.Errorf("cuda: access for device %d: %w", peer.Ordinal, err)
	}
	return nil
}

// Close unmaps the memory, which no queued work may still use. Closing again
// does nothing. Close must not overlap another call on s.
func (s *Shared) Close() error {
	if s.closed {
		return nil
	}
	if s.closed = true; s.retained {
		return s.release()
	}
	return errors.Join(s.device.callBetweenLaunches(cuMemUnmap, val(s.Ptr), val(s.Size)), s.unreserve(), s.release())
}

func (s *Shared) unreserve() error { return s.device.call(cuMemAddressFree, val(s.Ptr), val(s.Size)) }

func (s *Shared) release() error { return s.device.callBetweenLaunches(cuMemRelease, val(s.handle)) }
