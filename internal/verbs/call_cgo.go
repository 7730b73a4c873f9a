//go:build cgo

package verbs

/*
#cgo LDFLAGS: -ldl
#cgo nocallback call_int
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;

// On Linux a function ignores integer arguments beyond its own.
static int call_int(word f, word a, word b, word c, word d, word e) {
	return ((int (*)(word, word, word, word, word))f)(a, b, c, d, e);
}

static void *call_pointer(word f, word a, word b, word c, word d, word e, word g) {
	return ((void *(*)(word, word, word, word, word, word))f)(a, b, c, d, e, g);
}

static void *open_verbs(char **failure) {
	void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!library) *failure = strdup(dlerror());
	return library;
}
*/
import "C"

import (
	"fmt"
	"unsafe"
)

// link fills in the symbols that the library has.
func link() error {
	var failure *C.char
	library := C.open_verbs(&failure)
	if library == nil {
		defer C.free(unsafe.Pointer(failure))
		return fmt.Errorf("%s; install rdma-core's libibverbs and its providers", C.GoString(failure))
	}
	for _, s := range symbols {
		name := C.CString(s.name)
		s.address = uintptr(C.dlsym(library, name))
		C.free(unsafe.Pointer(name))
	}
	return nil
}

// callInt calls a function that returns an int. A pointer that is converted in
// the argument list moves to the heap, and stays alive for the call.
//
//go:uintptrescapes
func callInt(f, a, b, c, d, e uintptr) int {
	return int(C.call_int(C.word(f), C.word(a), C.word(b), C.word(c), C.word(d), C.word(e)))
}

// callPointer calls a function that returns a pointer, and returns errno too.
func callPointer(f uintptr, a [6]uintptr) (unsafe.Pointer, error) {
	p, errno := C.call_pointer(C.word(f), C.word(a[0]), C.word(a[1]), C.word(a[2]), C.word(a[3]), C.word(a[4]), C.word(a[5]))
	return p, errno
}
