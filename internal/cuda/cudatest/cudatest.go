// Package cudatest gives tests a GPU: the real one if there is one, and
// otherwise an emulator that runs the kernels' source on the CPU.
//
// The emulator checks logic, barriers and the use of the driver. It says nothing
// about speed or a GPU's memory model, and lets the host and every device
// address all memory. New device memory is junk in its first and last MiB.
//
// The environment steers it:
//
//	GOCCL_TEST_REQUIRE_GPU=1  fail rather than emulate
//	GOCCL_TEST_GPUS=n         emulate n devices, not one
//	GOCCL_TEST_MPS=1          report the Multi-Process Service
//	GOCCL_TEST_P2P=deny       refuse access between devices, and every Import
//	GOCCL_TEST_P2P=zeros      make Import succeed, but map unrelated memory
//	GOCCL_TEST_P2P=f:pair,…   give pairs of devices a fault; see below
//	GOCCL_TEST_EXCLUSIVE=pid  refuse a context to every other process
//	GOCCL_TEST_LAUNCHES=file  list each launch's blocks in file, whose name gains the process id
//	GOCCL_TEST_CACHE=dir      keep builds in dir, not in the temporary directory
//
// A pair is 0-2, or 0>2 for device 0's use of device 2's memory alone, or all. Its fault
// shows in what Import maps:
//
//	deny     the driver refuses
//	stall    a copy, or a kernel that has the address in its parameter, never ends
//	zeros    loads give zeros, and stores are lost
//	drop     loads work, and stores are lost
//	corrupt  like zeros, but for one page in every 2 MiB, from 3 MiB on
//	crash    any access ends the process
package cudatest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"testing"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels/gpu"
)

// Kernels holds the *.cu files that the emulator runs, and their headers.
// A test of other kernels replaces it before the first Setup.
var Kernels fs.FS = gpu.Source

var setupOnce = sync.OnceValues(setup)

// Setup chooses the driver, once per process and before any other use of
// package cuda. The error is cuda.ErrNoDriver only if cgo or g++ is absent.
func Setup() (emulated bool, err error) { return setupOnce() }

// Require is Setup for a test, which it skips if cgo or g++ is absent.
func Require(t testing.TB) (emulated bool) {
	t.Helper()
	emulated, err := Setup()
	if errors.Is(err, cuda.ErrNoDriver) {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	return emulated
}

func setup() (emulated bool, err error) {
	_, err = cuda.Count()
	switch {
	case !errors.Is(err, cuda.ErrNoDriver):
		return false, err
	case os.Getenv("GOCCL_TEST_REQUIRE_GPU") == "1":
		return false, errors.New("GOCCL_TEST_REQUIRE_GPU is set: " + err.Error())
	case !haveCgo:
		return false, err
	}
	library, err := buildEmulator(Kernels)
	if err != nil {
		return false, fmt.Errorf("build the GPU emulator: %w", err)
	}
	cuda.UseDriver(library)
	return true, nil
}
