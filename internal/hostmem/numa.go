package hostmem

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Node says which NUMA node memory should lie on. It is a preference: a full
// node, or a sandbox that forbids mbind, leaves the choice to the kernel.
type Node struct{ mask []uint64 }

// FirstTouch leaves pages on the node of the CPU that first asks for them, or
// where the process's memory policy puts them. It is the zero Node.
var FirstTouch Node

// OnNode returns the node that the kernel numbers so, or FirstTouch for -1.
func OnNode(number int) Node {
	if number < 0 {
		return FirstTouch
	}
	mask := make([]uint64, number/64+1)
	mask[number/64] = 1 << (number % 64)
	return Node{mask}
}

// Private is [Private] with the pages on a node.
func (n Node) Private(size int) ([]byte, error) {
	mem, err := Private(size)
	if err == nil {
		n.prefer(mem)
	}
	return mem, err
}

// prefer must precede the first use of mem.
func (n Node) prefer(mem []byte) {
	const preferred = 1 // MPOL_PREFERRED
	if n.mask != nil {
		// The kernel reads one bit fewer than it is told.
		_, _, _ = unix.Syscall6(unix.SYS_MBIND, Address(mem), uintptr(len(mem)), preferred,
			uintptr(unsafe.Pointer(&n.mask[0])), uintptr(64*len(n.mask)+1), 0)
	}
}

// preferFile relies on a memfd keeping the policy of a shared mapping.
func (n Node) preferFile(fd, size int) {
	if n.mask == nil {
		return
	}
	if mem, err := unix.Mmap(fd, 0, size, unix.PROT_NONE, unix.MAP_SHARED); err == nil {
		n.prefer(mem)
		_ = Unmap(mem) // it was mapped just now
	}
}
