// Package hostmem provides host memory that other processes can map. It lives
// in memfds, so nothing outlives the processes that hold it.
package hostmem

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// NewFile returns size zeroed bytes. They are reserved now and sealed against
// shrinking, so touching a mapping never faults.
func NewFile(size int) (*os.File, error) { return FirstTouch.NewFile(size) }

// NewFile is [NewFile] with the pages on a node.
func (n Node) NewFile(size int) (*os.File, error) {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err == nil && uint64(size)/uint64(system.Unit) > system.Totalram+system.Totalswap {
		return nil, fmt.Errorf("%d bytes are more than the machine has", size)
	}
	fd, err := unix.MemfdCreate("goccl", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	file := os.NewFile(uintptr(fd), "goccl")
	n.preferFile(fd, size)
	if err = reserve(fd, size); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("reserving %d bytes of shared memory: %w", size, err)
	}
	return file, nil
}

// reserve works in pieces, because a signal undoes a whole fallocate.
func reserve(fd, size int) error {
	const piece = 4 << 20
	for done := 0; done < size; {
		err := unix.Fallocate(fd, 0, int64(done), int64(min(piece, size-done)))
		if err == nil {
			done += piece
		} else if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
	return nil
}

// Address returns where b starts.
func Address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// AsBytes returns the memory of s.
func AsBytes[T any](s []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(element)))
}

// As returns b, which must be aligned, as elements of a type without pointers.
func As[T any](b []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(element)))
}
