package cuda_test

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

func TestAbsentOrBrokenLibrary(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "corrupt.so"), make([]byte, 4096), 0o600))
	for _, c := range []struct {
		name, path, text string
		absent           bool
	}{
		{"missing", "libgoccl-missing.so.1", "libgoccl-missing", true},
		{"corrupt", filepath.Join(dir, "corrupt.so"), "cannot be loaded", false},
		{"unrelated", "libm.so.6", "has no cu", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			if !isChild() {
				cudatest.Require(t)
				rerun(t, nil)
				return
			}
			cuda.UseDriver(c.path)
			_, countErr := cuda.Count()
			_, openErr := cuda.Open(0)
			_, infoErr := cuda.PointerInfo(1)
			for _, err := range []error{countErr, openErr, infoErr} {
				wantError(t, err, c.text)
				if errors.Is(err, cuda.ErrNoDriver) != c.absent || cuda.Initialized() {
					t.Errorf("%v: want absent %v; initialised %v", err, c.absent, cuda.Initialized())
				}
			}
		})
	}
}

// emulatedWith reports whether this is a child whose emulator has the given
// settings. The parent runs that child.
func emulatedWith(t *testing.T, env ...string) bool {
	if !cudatest.Require(t) {
		t.Skip("needs misbehaving or more hardware than the real GPU")
	}
	if !isChild() {
		rerun(t, nil, env...)
	}
	return isChild()
}

func TestNoDeviceIsAbsent(t *testing.T) {
	if !emulatedWith(t, "GOCCL_TEST_GPUS=0") {
		return
	}
	if _, err := cuda.Count(); !errors.Is(err, cuda.ErrNoDriver) {
		t.Errorf("got %v, want ErrNoDriver", err)
	}
}

func TestFailedInitIsNotAbsent(t *testing.T) {
	if !emulatedWith(t, "GOCCL_TEST_GPUS=broken") {
		return
	}
	_, err := cuda.Count()
	wantError(t, err, "cuInit: CUDA_ERROR_INVALID_VALUE")
	if errors.Is(err, cuda.ErrNoDriver) {
		t.Errorf("%v passes for an absent driver", err)
	}
}

func TestOpen(t *testing.T) {
	r := newRig(t)
	t.Logf("%+v; the driver lacks %v", r.Device, cuda.MissingSymbols())
	busID := regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)
	if r.Name == "" || !busID.MatchString(r.BusID) || r.UUID == [16]byte{} || r.SMs < 1 || r.Major < 1 {
		t.Error("the description is incomplete")
	}
	if !cuda.Initialized() || get(cuda.Open(0)) != r.Device {
		t.Error("the driver or the device was not kept")
	}
	if r.emulated && len(cuda.MissingSymbols()) > 0 {
		t.Error("the emulator is incomplete")
	}
	for _, ordinal := range []int{-1, get(cuda.Count())} {
		_, err := cuda.Open(ordinal)
		wantError(t, err, "no device")
	}
}

func TestOldDriverFailsOnlyWhenUsed(t *testing.T) {
	r := newRig(t)
	defer cuda.Hide("cuStreamBatchMemOp_v2")()
	defer cuda.Hide("cuFuncLoad")()
	p := r.zeros(4)
	wantError(t, r.Batch(r.stream, []cuda.StreamOp{cuda.Write32(p, 1)}), "has no cuStreamBatchMemOp_v2")
	check(t, r.launchAdd(r.addKernel(), r.stream, p, 1, 7))
	r.wantWords(p, 1, 7)
}

func TestThreadStateIsRestored(t *testing.T) {
	r := newRig(t)
	last := get(cuda.Open(get(cuda.Count()) - 1))
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for mode, ctx := range []uintptr{0, last.Context(), r.Context()} {
		cuda.SwapThreadState(ctx, int32(mode))
		r.zeros(4)
		// A thread without a context keeps ours.
		if gotCtx, gotMode := cuda.SwapThreadState(0, 0); gotCtx != cmp.Or(ctx, r.Context()) || int(gotMode) != mode {
			t.Errorf("context %#x and mode %d became %#x and %d", ctx, mode, gotCtx, gotMode)
		}
	}
}

func TestPeers(t *testing.T) {
	if cudatest.Require(t) && !emulatedWith(t, "GOCCL_TEST_GPUS=2", "GOCCL_TEST_MPS=1") {
		return
	}
	r := newRig(t)
	if get(cuda.Count()) < 2 || !get(r.CanAccess(get(cuda.Open(1)))) {
		t.Skip("needs two devices with peer access")
	}
	peer := &rig{Device: get(cuda.Open(1)), t: t}
	peer.stream = peer.newStream()
	if peer.UUID == r.UUID || (r.emulated && !r.MPS) {
		t.Errorf("got %+v and %+v", r.Device, peer.Device)
	}
	for _, d := range []*cuda.Device{peer.Device, peer.Device, r.Device} {
		check(t, r.EnablePeer(d))
	}
	shared := peer.newShared(1)
	check(t, shared.Grant(r.Device))
	check(t, peer.Write(shared.Ptr, make([]byte, 4), peer.stream))
	for _, p := range []cuda.Ptr{peer.zeros(4), shared.Ptr} {
		if info := get(cuda.PointerInfo(p)); info.Ordinal != 1 {
			t.Errorf("got %+v, want device 1", info)
		}
		check(t, r.launchAdd(r.addKernel(), r.stream, p, 1, 9))
		check(t, r.Sync(r.stream))
		peer.wantWords(p, 1, 9)
	}
}

func TestPeersDenied(t *testing.T) {
	if !emulatedWith(t, "GOCCL_TEST_GPUS=2", "GOCCL_TEST_P2P=deny") {
		return
	}
	r, peer := newRig(t), get(cuda.Open(1))
	if get(r.CanAccess(peer)) || !get(r.CanAccess(r.Device)) {
		t.Error("want access to the device's own memory alone")
	}
	wantError(t, r.EnablePeer(peer), "PEER_ACCESS_UNSUPPORTED")
	shared := r.newShared(1)
	wantError(t, shared.Grant(peer), "cuMemSetAccess")
	_, err := r.Import(get(shared.Export()), shared.Size)
	wantError(t, err, "cuMemImportFromShareableHandle")
}

func TestImportOfUnrelatedMemory(t *testing.T) {
	if !emulatedWith(t, "GOCCL_TEST_P2P=zeros") {
		return
	}
	r := newRig(t)
	shared := r.newShared(1)
	check(t, r.FillAsync(shared.Ptr, 1, 64, r.stream))
	r.wantWords(get(r.Import(get(shared.Export()), shared.Size)).Ptr, 16, 0)
}
