package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"
)

// A Ptr is an address that a device can use.
type Ptr uintptr

// Info describes the allocation that holds an address.
type Info struct {
	Ordinal  int  // the device that it was allocated on or registered with
	Host     bool // pinned host memory
	Managed  bool
	Base     Ptr // Base and Size span the allocation or, for virtual memory, its whole reservation
	Size     int
	BufferID uint64 // never reused within the process
	Mapped   bool   // the address has memory behind it
	Plain    bool   // from cuMemAlloc, and so covered by EnablePeer
}

var pointerAttributes = [...]int32{
	pointerMemoryType, pointerOrdinal, pointerIsManaged, pointerRangeStart, pointerRangeSize, pointerBufferID, pointerMapped, pointerLegacyIPC,
}

// PointerInfo describes p, whoever allocated it.
func PointerInfo(p Ptr) (Info, error) {
	if _, err := Count(); err != nil {
		return Info{}, err
	}
	// Each attribute gets a zeroed word, of which it fills the low 1, 4 or 8 bytes.
	var memoryType, ordinal, managed, base, size, id, mapped, plain uint64
	values := [len(pointerAttributes)]*uint64{&memoryType, &ordinal, &managed, &base, &size, &id, &mapped, &plain}
	// The driver does not promise to answer a thread that has no context.
	result := cuPointerGetAttributes.run(anyContext.Load(), val(len(values)), ref(&pointerAttributes[0]), ref(&values[0]), val(p))
	if err := cuPointerGetAttributes.check(result); err != nil {
		return Info{}, fmt.Errorf("cuda: address %#x: %w", uintptr(p), err)
	}
	if memoryType == 0 {
		return Info{}, fmt.Errorf("cuda: address %#x is not CUDA memory", uintptr(p))
	}
	return Info{
		Ordinal: int(int32(ordinal)), Host: memoryType == memoryTypeHost, Managed: managed != 0,
		Base: Ptr(base), Size: int(size), BufferID: id, Mapped: mapped != 0, Plain: plain != 0,
	}, nil
}

// Alloc returns device memory of undefined content.
func (d *Device) Alloc(bytes int) (Ptr, error) {
	if bytes <= 0 {
		return 0, badSize(bytes)
	}
	var p Ptr
	err := d.callBetweenLaunches(cuMemAlloc, ref(&p), val(bytes))
	return p, err
}

// Free releases memory from Alloc. It waits for all work on the device, so it
// must not be called while a kernel is waiting for the caller.
func (d *Device) Free(p Ptr) error { return d.callBetweenLaunches(cuMemFree, val(p)) }

// MemInfo returns the device's free and total memory in bytes.
func (d *Device) MemInfo() (free, total int, err error) {
	err = d.call(cuMemGetInfo, ref(&free), ref(&total))
	return free, total, err
}

// Pin lets every device address mem, and returns the address for d. mem must
// come from mmap, not from the Go heap, and stay mapped until Unpin.
func (d *Device) Pin(mem []byte) (Ptr, error) {
	if len(mem) == 0 {
		return 0, badSize(0)
	}
	if err := d.callBetweenLaunches(cuMemHostRegister, ref(&mem[0]), val(len(mem)), val(registerPortable|registerDeviceMap)); err != nil {
		return 0, err
	}
	var p Ptr
	if err := d.call(cuMemHostGetDevicePointer, ref(&p), ref(&mem[0]), val(0)); err != nil {
		return 0, errors.Join(err, d.Unpin(mem))
	}
	return p, nil
}

// Unpin undoes Pin. Like Free, it may wait for all work on the device.
func (d *Device) Unpin(mem []byte) error {
	return d.callBetweenLaunches(cuMemHostUnregister, ref(unsafe.SliceData(mem)))
}

// Write copies src to dst after the work queued on s, and waits for the copy.
func (d *Device) Write(dst Ptr, src []byte, s Stream) error {
	return d.transfer(src, s, func() error {
		return d.call(cuMemcpyHtoDAsync, val(dst), ref(&src[0]), val(len(src)), val(s))
	})
}

// Read fills dst from src after the work queued on s, and waits for the copy.
func (d *Device) Read(dst []byte, src Ptr, s Stream) error {
	return d.transfer(dst, s, func() error {
		return d.call(cuMemcpyDtoHAsync, ref(&dst[0]), val(src), val(len(dst)), val(s))
	})
}

func (d *Device) transfer(host []byte, s Stream, enqueue func() error) error {
	// A copy of pageable memory may wait for the stream while holding driver
	// locks, and so stop the very launch that the stream is waiting for.
	if err := d.Sync(s); err != nil || len(host) == 0 {
		return err
	}
	var pinner runtime.Pinner
	pinner.Pin(&host[0])
	defer pinner.Unpin()
	if err := enqueue(); err != nil {
		return err
	}
	return d.Sync(s)
}

// CopyAsync queues a copy between ranges of device or pinned memory that do not overlap.
func (d *Device) CopyAsync(dst, src Ptr, bytes int, s Stream) error {
	if bytes <= 0 {
		return emptyOrBad(bytes)
	}
	return d.call(cuMemcpyAsync, val(dst), val(src), val(bytes), val(s))
}

// FillAsync queues setting every byte of a range to value.
func (d *Device) FillAsync(dst Ptr, value byte, bytes int, s Stream) error {
	if bytes <= 0 {
		return emptyOrBad(bytes)
	}
	return d.call(cuMemsetD8Async, val(dst), val(value), val(bytes), val(s))
}

func badSize(bytes int) error { return fmt.Errorf("cuda: invalid size of %d bytes", bytes) }

func emptyOrBad(bytes int) error {
	if bytes == 0 {
		return nil
	}
	return badSize(bytes)
}
