package gpu

import (
	"os"
	"testing"
	"unsafe"
)

func TestImageIsCurrent(t *testing.T) {
	want, err := Stamp(Packed)
	if err != nil {
		t.Fatal(err)
	}
	got, err := os.ReadFile("kernels.stamp")
	if err != nil {
		t.Fatal(err)
	}
	if string(got) != want {
		t.Errorf("kernels.fatbin.zst is stale: run go generate ./kernels/gpu\nstamp:\n%swant:\n%s", got, want)
	}
	if len(Packed) >= 8_000_000 {
		t.Errorf("the image has %d bytes; the limit is 8 MB", len(Packed))
	}
}

// layout.cuh asserts the same sizes.
func TestLayoutSizes(t *testing.T) {
	if args, link := unsafe.Sizeof(Args{}), unsafe.Sizeof(Link{}); args != 216 || link != LinkBytes {
		t.Errorf("Args has %d bytes and Link %d", args, link)
	}
	if at := unsafe.Offsetof(Inbox{}.Returned); at != 384 {
		t.Errorf("Inbox.Returned lies at %d", at)
	}
}
