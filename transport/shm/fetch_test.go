package shm

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/transport"
)

// loopback returns a fetcher that is its own peer.
func loopback(t *testing.T) *fetcher {
	f := &fetcher{us: self(), peer: self(), welcome: true}
	if err := f.us.read(nil, 0); err != nil {
		t.Skip("no privilege for process_vm_readv: ", err)
	}
	return f
}

func lendPrivate(t *testing.T, f *fetcher, src []byte) {
	offer := make([]byte, transport.OfferBytes)
	if !f.OfferPrivate(offer, src) || !f.acceptPrivate(offer) || !f.Fetchable() {
		t.Fatal("the memory was not lent")
	}
}

func pages(t *testing.T, n int) []byte {
	mem, err := unix.Mmap(-1, 0, n*os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	return mem
}

func TestFetchStaysWithinTheLoan(t *testing.T) {
	f, src, got := loopback(t), pages(t, 1), make([]byte, 4)
	copy(src, "0123456789")
	lendPrivate(t, f, src[1:9])
	if err := f.Fetch(got, 4); err != nil || !bytes.Equal(got, src[5:9]) {
		t.Errorf("got %q, %v", got, err)
	}
	if err := f.Fetch(got, 5); !errors.Is(err, transport.ErrShortLoan) {
		t.Errorf("past the end: %v", err)
	}
	if f.acceptPrivate(make([]byte, transport.OfferBytes)) || f.Fetchable() {
		t.Error("the loan has outlasted the next offer")
	}
}

func TestMemoryThatTheKernelRefuses(t *testing.T) {
	f, src, page := loopback(t), pages(t, 2), os.Getpagesize()
	if err := unix.Mprotect(src[page:], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	if f.OfferPrivate(make([]byte, transport.OfferBytes), src[page:]) {
		t.Error("it has been offered")
	}
	lendPrivate(t, f, src)
	if err := f.Fetch(make([]byte, len(src)), 0); !errors.Is(err, unix.EFAULT) {
		t.Errorf("half a copy gave %v", err)
	}
}

func TestFetchFromAProcessThatIsNotThePeer(t *testing.T) {
	f, src := loopback(t), pages(t, 1)
	lendPrivate(t, f, src)
	f.peer.SealAt = hostmem.Address(src) // as in a process that has the same addresses
	if err := f.Fetch(make([]byte, 8), 0); !errors.Is(err, errNotThePeer) {
		t.Errorf("from a stranger: %v", err)
	}
	gone := exec.CommandContext(t.Context(), "true")
	if err := gone.Run(); err != nil {
		t.Fatal(err)
	}
	f.peer.id = gone.Process.Pid
	if err := f.Fetch(make([]byte, 8), 0); !errors.Is(err, unix.ESRCH) {
		t.Errorf("from the dead: %v", err)
	}
}
