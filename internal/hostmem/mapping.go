package hostmem

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	hugePage  = 2 << 20
)

// Map maps the whole of a file from NewFile, which may then be closed.
//
// It asks for huge pages, with which a pass over a large buffer misses the TLB
// far less, and so starts on the boundary of one.
func Map(file *os.File) ([]byte, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	size := int(info.Size())
	room, err := Private(size + hugePage)
	if err != nil {
		return nil, err
	}
	start := int(-Address(room) % hugePage)
	mem := room[start : start+size : start+size]
	for _, spare := range [][]byte{room[:start], room[start+roundUp(size):]} {
		if len(spare) > 0 {
			_ = Unmap(spare) // at worst untouched addresses stay reserved
		}
	}
	if err := mapOver(mem, file); err != nil {
		_ = Unmap(mem) // the first error says more
		return nil, err
	}
	return mem, nil
}

// mapOver replaces what is mapped at mem with a file of that length.
func mapOver(mem []byte, file *os.File) error {
	at := unsafe.Pointer(unsafe.SliceData(mem))
	if _, err := unix.MmapPtr(int(file.Fd()), 0, at, uintptr(len(mem)), readWrite, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE); err != nil {
		return fmt.Errorf("mapping %d bytes of shared memory: %w", len(mem), err)
	}
	if whole := len(mem) &^ (hugePage - 1); whole > 0 {
		_ = unix.Madvise(mem[:whole], unix.MADV_COLLAPSE) // small pages work too
	}
	return nil
}

// Private maps size zeroed bytes that lie outside the Go heap.
func Private(size int) ([]byte, error) {
	mem, err := unix.MmapPtr(-1, 0, nil, uintptr(size), readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	return unsafe.Slice((*byte)(mem), size), nil
}

// Unmap releases the result of Map or Private.
func Unmap(mem []byte) error {
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(mem)), uintptr(len(mem)))
}
