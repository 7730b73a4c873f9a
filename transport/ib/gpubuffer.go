package ib

import (
	"os"
	"slices"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/verbs"
)

// gpuBuffer is device memory of AllocDevice or Register that some link has been lent.
// It is listed in nics until it is freed or deregistered.
type gpuBuffer struct {
	*devmem.Region
	register func(n *nic, p cuda.Ptr, bytes int) (*verbs.MR, error)
	freed    bool // guarded by nics
}

// adoptBuffer returns the one gpuBuffer of a region.
func adoptBuffer(region *devmem.Region, g *gpuInbox) *gpuBuffer {
	nics.Lock()
	defer nics.Unlock()
	if i := slices.IndexFunc(nics.buffers, func(b *gpuBuffer) bool { return b.Region == region }); i >= 0 {
		return nics.buffers[i]
	}
	b := &gpuBuffer{Region: region, register: g.registerRange}
	nics.buffers = append(nics.buffers, b)
	region.OnFree(b.free)
	return b
}

// bufferAt returns the buffer that holds an address, or nil. The newest counts: the
// owner of an older one at that address has freed it without telling us.
func bufferAt(p cuda.Ptr) *gpuBuffer {
	nics.Lock()
	defer nics.Unlock()
	for _, b := range slices.Backward(nics.buffers) {
		if b.room(p) > 0 {
			return b
		}
	}
	return nil
}

// room returns the bytes from p to the buffer's end, or 0 if p lies outside.
func (b *gpuBuffer) room(p cuda.Ptr) uint64 {
	return uint64(b.Size) - min(uint64(p-b.Ptr), uint64(b.Size))
}

// on returns the buffer's registration with a NIC that the caller holds open, or nil if it cannot
// have one. It lasts until the buffer is freed or the device is closed.
func (b *gpuBuffer) on(n *nic) *verbs.MR {
	nics.Lock()
	mr, tried := n.buffers[b]
	tried = tried || b.freed
	nics.Unlock()
	if tried {
		return mr
	}
	// The driver may wait for a kernel, and that for a relay which needs the lock.
	page := cuda.Ptr(os.Getpagesize()) // a dma-buf has whole pages of the host's
	start, end := b.Ptr&^(page-1), (b.Ptr+cuda.Ptr(b.Size)+page-1)&^(page-1)
	mr, _ = b.register(n, start, int(end-start)) // else it is copied
	nics.Lock()
	defer nics.Unlock()
	if _, overtaken := n.buffers[b]; !overtaken && !b.freed {
		n.buffers[b] = mr
	} else if mr != nil {
		_ = mr.Close() // at worst the pages stay pinned
	}
	return n.buffers[b]
}

// reaches registers the buffer with a device, and reports whether that has worked.
func (b *gpuBuffer) reaches(device string) bool {
	n, err := openNIC(device)
	if err != nil {
		return false
	}
	defer n.release() //nolint:errcheck // at worst the device stays open
	return b.on(n) != nil
}

func (b *gpuBuffer) free() {
	nics.Lock()
	defer nics.Unlock()
	b.freed = true
	nics.buffers = slices.DeleteFunc(nics.buffers, func(other *gpuBuffer) bool { return other == b })
	for _, n := range nics.open {
		_ = n.forgetBuffer(b) // at worst the old pages stay pinned; no key of theirs is used again
	}
}

func (n *nic) forgetBuffer(b *gpuBuffer) error {
	mr := n.buffers[b]
	if delete(n.buffers, b); mr == nil {
		return nil
	}
	return mr.Close()
}
