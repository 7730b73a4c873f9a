package shm

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/transport"
)

// Private memory cannot be mapped, but the kernel copies from it for a process that may trace
// its owner. It is never written that way: nothing could stop a frozen peer from doing so late.

// private takes the place of a region's ID in an offer, and the offset is then an address.
const private = math.MaxUint64

// seal is read along with every fetch, since a dead peer's process ID may go to another.
var seal = func() (s [16]byte) {
	rand.Read(s[:])
	return s
}()

// process is the way into a process's memory.
type process struct {
	id     int
	SealAt uintptr
	Seal   [16]byte
}

func self() process { return process{unix.Getpid(), hostmem.Address(seal[:]), seal} }

var errNotThePeer = errors.New("the process is not the peer")

func (p *process) read(dst []byte, address uintptr) error {
	var found [len(seal)]byte
	local := [...]unix.Iovec{{Base: unsafe.SliceData(dst)}, {Base: &found[0], Len: uint64(len(found))}}
	local[0].SetLen(len(dst))
	remote := [...]unix.RemoteIovec{{Base: address, Len: len(dst)}, {Base: p.SealAt, Len: len(found)}}
	n, err := unix.ProcessVMReadv(p.id, local[:], remote[:], 0)
	switch {
	case err != nil:
		return err
	case n != len(dst)+len(found):
		return unix.EFAULT
	case found != p.Seal:
		return errNotThePeer
	}
	return nil
}

type fetcher struct {
	us, peer process
	welcome  bool // the peer has proven that it can read our memory
	// proven is where the last buffer began that the kernel could read. It refuses some, such as a driver's.
	proven uintptr
	// The private src of the peer's latest offer.
	address uintptr
	length  int
}

// introduce has each end try to read the other's memory.
func (f *fetcher) introduce(ctx context.Context, p *transport.Pair, conn *transport.FileConn, allowed bool) (err error) {
	if allowed {
		f.us = self()
	}
	if f.peer, err = p.Swap(ctx, f.us); err != nil {
		return err
	}
	f.peer.id = conn.PeerProcess()
	f.welcome, err = p.Swap(ctx, allowed && f.peer.SealAt != 0 && f.peer.read(nil, 0) == nil)
	return err
}

// OfferPrivate implements transport.Fetcher.
func (f *fetcher) OfferPrivate(offer, src []byte) bool {
	address := hostmem.Address(src)
	var first [1]byte
	if !f.welcome || address != f.proven && f.us.read(first[:], address) != nil {
		return false
	}
	f.proven = address
	putPlace(offer, private, uint64(address), len(src))
	return true
}

// acceptPrivate reports whether a place is in private memory.
func (f *fetcher) acceptPrivate(place []byte) bool {
	if f.length = 0; binary.NativeEndian.Uint64(place) != private {
		return false
	}
	f.address, f.length = uintptr(binary.NativeEndian.Uint64(place[8:])), int(binary.NativeEndian.Uint64(place[16:]))
	return true
}

// Fetchable implements transport.Fetcher.
func (f *fetcher) Fetchable() bool { return f.length != 0 }

// Fetch implements transport.Fetcher.
func (f *fetcher) Fetch(dst []byte, offset int) error {
	if offset+len(dst) > f.length {
		return transport.ErrShortLoan
	}
	if err := f.peer.read(dst, f.address+uintptr(offset)); err != nil {
		return fmt.Errorf("reading its memory: %w (GOCCL_SHM_FETCH_DISABLE=1 avoids that)", err)
	}
	return nil
}
