//go:build !cgo

package verbs

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

func link() error { return errors.New("the program was built without cgo, which RDMA needs") }

func callInt(_, _, _, _, _, _ uintptr) int { return int(unix.ENOSYS) }

func callPointer(uintptr, [6]uintptr) (unsafe.Pointer, error) { return nil, unix.ENOSYS }
