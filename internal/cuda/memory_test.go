package cuda_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/cuda"
)

func TestCopies(t *testing.T) {
	r := newRig(t)
	random := rand.NewChaCha8([32]byte{})
	for _, s := range []cuda.Stream{0, r.stream} {
		for _, size := range []int{0, 1, 4097, 1 << 20} {
			a, b := r.zeros(size+1), r.zeros(size+2)
			data, got := make([]byte, size), make([]byte, size+2)
			get(random.Read(data))
			check(t, r.Write(a, data, s))
			check(t, r.FillAsync(b, 0xEE, size+2, s))
			check(t, r.CopyAsync(b+1, a, size, s))
			check(t, r.Read(got, b, s))
			if !bytes.Equal(got[1:size+1], data) || got[0] != 0xEE || got[size+1] != 0xEE {
				t.Errorf("%d bytes on stream %#x came back changed", size, s)
			}
		}
	}
}

func TestBadSizes(t *testing.T) {
	r := newRig(t)
	free, total, err := r.MemInfo()
	if err != nil || free <= 0 || free > total {
		t.Fatalf("%d of %d bytes free: %v", free, total, err)
	}
	_, err = r.Alloc(2 * total)
	wantError(t, err, "cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY")
	_, err = r.Alloc(-1)
	wantError(t, err, "invalid size")
	_, err = r.Pin(nil)
	wantError(t, err, "invalid size")
	wantError(t, r.FillAsync(r.zeros(4), 0, -1, r.stream), "invalid size")
	r.newShared(1)
	_, err = r.NewShared(math.MaxInt)
	wantError(t, err, "invalid size")
}

var goMemory [64]byte

func TestPointerInfo(t *testing.T) {
	r := newRig(t)
	_, pinned := r.flag()
	shared := r.newShared(1)
	ids := map[uint64]bool{}
	for _, want := range []cuda.Info{
		{Base: r.zeros(1024), Size: 1024, Mapped: true, Plain: true},
		{Base: pinned, Size: os.Getpagesize(), Mapped: true, Host: true},
		{Base: shared.Ptr, Size: shared.Size, Mapped: true},
	} {
		got := get(cuda.PointerInfo(want.Base + 100))
		if want.BufferID = got.BufferID; got != want || ids[got.BufferID] {
			t.Errorf("got %+v, want %+v with an ID of its own", got, want)
		}
		ids[got.BufferID] = true
	}
	_, err := cuda.PointerInfo(cuda.Ptr(unsafe.Pointer(&goMemory)))
	wantError(t, err, "is not CUDA memory")
}

func TestSharedAcrossProcesses(t *testing.T) {
	const sizeVariable = "GOCCL_TEST_SHARED_SIZE"
	r := newRig(t)
	if isChild() {
		shared := get(r.Import(3, get(strconv.Atoi(os.Getenv(sizeVariable)))))
		check(t, unix.Close(3))
		r.wantWords(shared.Ptr, shared.Size/4, 0x11111111)
		check(t, r.FillAsync(shared.Ptr, 0x22, shared.Size, r.stream))
		check(t, r.Sync(r.stream))
		check(t, shared.Close())
		return
	}
	const asked = 2<<20 + 1
	shared := r.newShared(asked)
	if shared.Size < asked {
		t.Fatalf("got %d bytes, want at least %d", shared.Size, asked)
	}
	check(t, r.FillAsync(shared.Ptr, 0x11, shared.Size, r.stream))
	check(t, r.Sync(r.stream))
	file := os.NewFile(uintptr(get(shared.Export())), "shared")
	defer file.Close()
	if get(unix.FcntlInt(file.Fd(), unix.F_GETFD, 0))&unix.FD_CLOEXEC == 0 {
		t.Error("the descriptor would survive exec")
	}
	rerun(t, []*os.File{file}, fmt.Sprint(sizeVariable, "=", shared.Size))
	r.wantWords(shared.Ptr, shared.Size/4, 0x22222222)

	_, err := r.Import(int(file.Fd()), 2*shared.Size)
	wantError(t, err, "cuMemMap")
	check(t, shared.Close())
	_, err = shared.Export()
	wantError(t, err, "closed")
}
