//go:build cgo

package cuda

/*
#cgo LDFLAGS: -ldl
#cgo noescape trampoline
#cgo nocallback trampoline
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef uintptr_t word;
typedef struct { word get_context, set_context, exchange_mode, relaxed_mode; } hooks;

// A goroutine may change threads between cgo calls, and the thread may belong
// to a framework. So one call sets the thread's state, uses it and restores it.
// args holds count pairs of words, and an argument is the sum of its pair.
// On Linux a function ignores integer arguments beyond its own.
static int trampoline(const hooks *h, word function, word context, _Bool relax, const word *args, int count) {
	word a[11] = {0};
	for (int i = 0; i < count; i++) a[i] = args[2*i] + args[2*i + 1];

	int (*set_context)(word) = (void *)h->set_context;
	int (*exchange_mode)(int *) = (void *)h->exchange_mode;
	word previous = context;
	if (context) {
		int failure = ((int (*)(word *))h->get_context)(&previous);
		if (!failure && previous != context) failure = set_context(context);
		if (failure) return failure;
	}
	int mode = (int)h->relaxed_mode;
	relax = relax && exchange_mode(&mode) == 0;
	int result = ((int (*)(word, word, word, word, word, word, word, word, word, word, word))function)(
		a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
	if (relax) exchange_mode(&mode);
	// A thread that had no context keeps ours: switching takes a lock that all
	// threads of the process share, and would do so twice in every call.
	if (previous && previous != context) set_context(previous);
	return result;
}

// The handle is passed by value, which each architecture does in its own way.
typedef struct { char bytes[64]; } ipc_handle;
static int open_ipc(word function, word *address, const ipc_handle *handle, word flags) {
	return ((int (*)(word *, ipc_handle, unsigned))function)(address, *handle, flags);
}
static word open_ipc_address(void) { return (word)open_ipc; }

// dlerror is per thread, so it is read in the same call.
static void *open_library(const char *path, char *why, size_t size) {
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	if (!library) snprintf(why, size, "%s", dlerror());
	return library;
}
*/
import "C"

import (
	"fmt"
	"strings"
	"unsafe"
)

var hooks C.hooks

// link opens the driver library and fills in the symbols that it has.
func link(path string) error {
	cPath := C.CString(path)
	defer C.free(unsafe.Pointer(cPath))
	var why [1024]C.char
	library := C.open_library(cPath, &why[0], C.size_t(len(why)))
	if library == nil {
		message := C.GoString(&why[0])
		// Only the library itself being missing counts, not one that it needs.
		if strings.Contains(message, path+": ") && strings.HasSuffix(message, "No such file or directory") {
			return fmt.Errorf("%w: %s", ErrNoDriver, message)
		}
		return fmt.Errorf("cuda: %s cannot be loaded: %s", path, message)
	}
	for _, s := range symbols {
		name := C.CString(s.name)
		s.address = uintptr(C.dlsym(library, name))
		C.free(unsafe.Pointer(name))
	}
	hooks = C.hooks{
		get_context:   C.word(cuCtxGetCurrent.address),
		set_context:   C.word(cuCtxSetCurrent.address),
		exchange_mode: C.word(cuThreadExchangeStreamCaptureMode.address),
		relaxed_mode:  captureRelaxed,
	}
	return nil
}

// openIPC calls cuIpcOpenMemHandle with ctx current.
func openIPC(ctx uintptr, p *Ptr, h *IPCHandle) int {
	adapter := symbol{mode: cuIpcOpenMemHandle.mode, address: uintptr(C.open_ipc_address())}
	return invoke(&adapter, ctx, []arg{val(cuIpcOpenMemHandle.address), ref(p), ref(h), val(ipcLazyPeerAccess)})
}

// invoke calls s with ctx current, or with the thread as it is if ctx is zero.
//
// What args points to is not pinned, which would cost an allocation. It stays
// in place all the same: the heap does not move, a stack does not move during a
// C call that never calls back, and the driver keeps no address afterwards.
func invoke(s *symbol, ctx uintptr, args []arg) int {
	words := (*C.word)(unsafe.Pointer(unsafe.SliceData(args)))
	return int(C.trampoline(&hooks, C.word(s.address), C.word(ctx), C._Bool(s.mode), words, C.int(len(args))))
}
