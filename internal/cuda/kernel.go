package cuda

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Module is device code loaded on one device, for the life of the process.
type Module uintptr

// A Function is a kernel of a Module.
type Function uintptr

// Load loads a fatbin, a cubin or PTX text. It may wait for all work on the device.
func (d *Device) Load(image []byte) (Module, error) {
	if len(image) == 0 {
		return 0, errors.New("cuda: empty module image")
	}
	// PTX must end in a zero byte, and the binary forms must be aligned to 8.
	words := make([]uint64, len(image)/8+1)
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), len(image)), image)
	var m Module
	err := d.callBetweenLaunches(cuModuleLoadData, ref(&m), ref(&words[0]))
	return m, err
}

// Function returns the named kernel, fully loaded. Loading may wait for running
// kernels; left to the first launch, it could wait for one that waits for that launch.
func (d *Device) Function(m Module, name string) (Function, error) {
	var f Function
	cName, err := unix.BytePtrFromString(name)
	if err == nil {
		err = d.call(cuModuleGetFunction, ref(&f), val(m), ref(cName))
	}
	// In drivers without cuFuncLoad, cuModuleGetFunction has done all the loading.
	if err == nil && cuFuncLoad.address != 0 {
		err = d.call(cuFuncLoad, val(f))
	}
	if err != nil {
		return 0, fmt.Errorf("cuda: kernel %q: %w", name, err)
	}
	return f, nil
}

// Occupancy returns how many blocks of the given shape one multiprocessor runs at once.
func (d *Device) Occupancy(f Function, threads, sharedBytes int) (blocksPerSM int, err error) {
	if err := checkShape(1, threads, sharedBytes); err != nil {
		return 0, err
	}
	var blocks int32
	err = d.call(cuOccupancy, ref(&blocks), val(f), val(threads), val(sharedBytes))
	return int(blocks), err
}

// Launch queues f on s. args is the kernel's one parameter, a struct of exactly
// that size; it is copied before Launch returns.
func (d *Device) Launch(f Function, blocks, threads, sharedBytes int, s Stream, args []byte) error {
	return d.launch(f, blocks, threads, sharedBytes, s, args, false)
}

// LaunchEarly is Launch for a kernel that begins with griddepcontrol.wait from
// sm_90 on. There the GPU readies it while the stream's previous kernel ends.
func (d *Device) LaunchEarly(f Function, blocks, threads, sharedBytes int, s Stream, args []byte) error {
	return d.launch(f, blocks, threads, sharedBytes, s, args, d.Major >= 9)
}

func (d *Device) launch(f Function, blocks, threads, sharedBytes int, s Stream, args []byte, early bool) error {
	if err := checkShape(blocks, threads, sharedBytes); err != nil {
		return err
	}
	size := len(args)
	extra := launchExtra{launchBufferPointer, unsafe.Pointer(unsafe.SliceData(args)), launchBufferSize, &size, launchEnd}
	config := launchConfig{grid: [3]uint32{uint32(blocks), 1, 1}, block: [3]uint32{uint32(threads), 1, 1}, sharedBytes: uint32(sharedBytes), stream: s}
	if early {
		config.attributes, config.count = &launchAttribute{id: launchEarly, value: 1}, 1
	}
	return d.call(cuLaunchKernel, ref(&config), val(f), val(0), ref(&extra))
}

// checkShape refuses what the driver's 32-bit parameters would silently truncate.
func checkShape(blocks, threads, sharedBytes int) error {
	if min(blocks, threads) < 1 || sharedBytes < 0 || max(blocks, threads, sharedBytes) > math.MaxInt32 {
		return fmt.Errorf("cuda: invalid launch of %d blocks, %d threads, %d shared bytes", blocks, threads, sharedBytes)
	}
	return nil
}
