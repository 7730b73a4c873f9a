//go:build cgo

package main

/*
#cgo CFLAGS: -std=gnu11
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

// The few calls of the CUDA driver that the example needs. With a toolkit, use cuda.h.
typedef uintptr_t handle;
static void *driver;
enum { NOT_FOUND = 500, NON_BLOCKING = 1 };

#define TRY(name, ...) do { \
	int (*f)() = dlsym(driver, #name); \
	int result = f ? f(__VA_ARGS__) : NOT_FOUND; \
	if (result) return result; \
} while (0)

static char *open_driver(void) { return (driver = dlopen("libcuda.so.1", RTLD_NOW)) ? NULL : dlerror(); }
static int error_name(int code, const char **name) { TRY(cuGetErrorName, code, name); return 0; }

// goccl works in a GPU's primary context, as the CUDA runtime does.
static int open_gpu(int turn) {
	int count, device;
	handle context;
	TRY(cuInit, 0);
	TRY(cuDeviceGetCount, &count);
	TRY(cuDeviceGet, &device, count ? turn % count : 0);
	TRY(cuDevicePrimaryCtxRetain, &context, device);
	TRY(cuCtxSetCurrent, context);
	return 0;
}

static int new_stream(handle *stream) { TRY(cuStreamCreate, stream, NON_BLOCKING); return 0; }
static int load(handle *module, const char *ptx) { TRY(cuModuleLoadData, module, ptx); return 0; }
static int function(handle *kernel, handle module, const char *name) { TRY(cuModuleGetFunction, kernel, module, name); return 0; }

static int zeros(handle *memory, size_t bytes, handle stream) {
	TRY(cuMemAlloc_v2, memory, bytes);
	TRY(cuMemsetD8Async, *memory, 0, bytes, stream);
	return 0;
}

static int launch(handle kernel, handle stream, void *args, size_t bytes) {
	struct { unsigned grid[3], block[3], shared; handle stream; void *attributes; unsigned count; }
		config = {{64, 1, 1}, {256, 1, 1}, 0, stream};
	void *extra[] = {(void *)1, args, (void *)2, &bytes, NULL}; // CU_LAUNCH_PARAM_BUFFER_POINTER and _SIZE
	TRY(cuLaunchKernelEx, &config, kernel, NULL, extra);
	return 0;
}

static int read_back(void *dst, handle src, size_t bytes, handle stream) {
	TRY(cuMemcpyDtoHAsync_v2, dst, src, bytes, stream);
	TRY(cuStreamSynchronize, stream);
	return 0;
}
*/
import "C"

import (
	"fmt"
	"unsafe"
)

// gpu keeps the first error of the driver, after which its methods do nothing.
// What they make lasts as long as the process.
type gpu struct{ err error }

func (g *gpu) do(what string, call func(result *C.handle) C.int) uintptr {
	var result C.handle
	if g.err != nil {
		return 0
	}
	if code := call(&result); code != 0 {
		var name *C.char
		C.error_name(code, &name)
		g.err = fmt.Errorf("%s: CUDA error %d %s", what, code, C.GoString(name))
	}
	return uintptr(result)
}

// openGPU deals out the GPUs in turn.
func openGPU(turn int) *gpu {
	g := new(gpu)
	if why := C.open_driver(); why != nil {
		g.err = fmt.Errorf("this example needs an NVIDIA GPU and its driver: %s", C.GoString(why))
	}
	g.do("opening a GPU", func(*C.handle) C.int { return C.open_gpu(C.int(turn)) })
	return g
}

func (g *gpu) newStream() uintptr {
	return g.do("making a stream", func(stream *C.handle) C.int { return C.new_stream(stream) })
}

func (g *gpu) load(ptx string) uintptr {
	text := C.CString(ptx)
	defer C.free(unsafe.Pointer(text))
	return g.do("loading the kernels", func(module *C.handle) C.int { return C.load(module, text) })
}

func (g *gpu) function(module uintptr, name string) uintptr {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return g.do("finding "+name, func(kernel *C.handle) C.int { return C.function(kernel, C.handle(module), text) })
}

// zeros allocates count float32s.
func (g *gpu) zeros(count int, stream uintptr) uintptr {
	return g.do("allocating", func(memory *C.handle) C.int { return C.zeros(memory, C.size_t(4*count), C.handle(stream)) })
}

func (g *gpu) launch(kernel, stream uintptr, args arguments) {
	g.do("launching", func(*C.handle) C.int {
		return C.launch(C.handle(kernel), C.handle(stream), unsafe.Pointer(&args), C.size_t(unsafe.Sizeof(args)))
	})
}

func (g *gpu) read(memory uintptr, count int, stream uintptr) []float32 {
	values := make([]float32, count)
	g.do("reading", func(*C.handle) C.int {
		return C.read_back(unsafe.Pointer(&values[0]), C.handle(memory), C.size_t(4*count), C.handle(stream))
	})
	return values
}
