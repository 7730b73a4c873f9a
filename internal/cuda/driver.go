// Package cuda is a thin binding of the CUDA driver, which it opens at run time.
//
// Any goroutine may make any call. A call leaves its thread's current context
// and capture mode as it found them, and does not disturb a graph capture that
// is under way on another stream.
package cuda

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrNoDriver reports that there is no GPU to use: no driver library, no
// device, or a build without cgo. A driver that is present but fails gives
// another error.
var ErrNoDriver = errors.New("cuda: no driver or device")

var (
	libraryPath = "libcuda.so.1"
	initialized atomic.Bool
	loadOnce    = sync.OnceValues(load)
)

// UseDriver makes the package load the library at path in place of
// libcuda.so.1. It is for tests, and must precede every other call, except
// for a Count that failed.
func UseDriver(path string) {
	libraryPath = path
	loadOnce = sync.OnceValues(load)
}

// Count returns the number of devices, which is positive unless there is an
// error. The first call loads and initialises the driver.
func Count() (int, error) { return loadOnce() }

// Initialized reports whether this package has initialised the driver.
func Initialized() bool { return initialized.Load() }

func load() (int, error) {
	if err := link(libraryPath); err != nil {
		return 0, err
	}
	for _, s := range []*symbol{cuGetErrorName, cuCtxGetCurrent, cuCtxSetCurrent, cuThreadExchangeStreamCaptureMode} {
		if s.address == 0 {
			return 0, s.missing()
		}
	}
	if err := call(cuInit, val(0)); failedWith(err, errNoDevice) || failedWith(err, errStubLibrary) {
		return 0, fmt.Errorf("%w: %w", ErrNoDriver, err)
	} else if err != nil {
		return 0, err
	}
	var count int32
	if err := call(cuDeviceGetCount, ref(&count)); err != nil {
		return 0, err
	}
	if count == 0 {
		return 0, fmt.Errorf("%w: the driver lists no device", ErrNoDriver)
	}
	initialized.Store(true)
	return int(count), nil
}

// An arg is an integer or a pointer; the other field is zero. A pointer keeps
// its type until it is in C, so that it follows a stack that grows on the way.
type arg struct {
	integer uintptr
	pointer unsafe.Pointer
}

func val[T ~int | ~int32 | ~uint8 | ~uint64 | ~uintptr](v T) arg { return arg{integer: uintptr(v)} }

func ref[T any](p *T) arg { return arg{pointer: unsafe.Pointer(p)} }

// call calls a driver function that needs no context.
func call(s *symbol, args ...arg) error { return s.check(s.run(0, args...)) }

// call calls a driver function in the device's context.
func (d *Device) call(s *symbol, args ...arg) error { return s.check(s.run(d.context, args...)) }

// notLinked is the result of running a symbol that the driver lacks.
const notLinked = -1

func (s *symbol) run(ctx uintptr, args ...arg) int {
	if s.address == 0 {
		return notLinked
	}
	return invoke(s, ctx, args)
}

func (s *symbol) check(result int) error {
	switch result {
	case success:
		return nil
	case notLinked:
		return s.missing()
	}
	return &callError{s.name, result}
}

func (s *symbol) missing() error {
	return fmt.Errorf("cuda: %s has no %s: the driver is too old", libraryPath, s.name)
}

type callError struct {
	call   string
	result int
}

func (e *callError) Error() string {
	var name *byte
	if cuGetErrorName.run(0, val(e.result), ref(&name)) != success {
		return fmt.Sprintf("%s: CUDA error %d", e.call, e.result)
	}
	return e.call + ": " + unix.BytePtrToString(name)
}

func failedWith(err error, result int) bool {
	failure, ok := errors.AsType[*callError](err)
	return ok && failure.result == result
}
