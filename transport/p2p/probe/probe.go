// Package probe proves that one GPU's kernels can use another's memory.
//
// The owner fills a Target through its own GPU. The transfer kernel, on the other
// GPU, loads all of it and stores another pattern over it. Each end then reads
// what it holds with the driver's copies, which cross to no other GPU.
//
// The kernel runs in a cuda.Child, which can be killed.
package probe

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
)

// Bytes is the size of a Target: two of a GPU's large pages, and thousands of packets.
const Bytes = 4 << 20

// Remedy goes with every BrokenError.
const Remedy = "the likely cause is PCIe ACS, an IOMMU or a driver that offers P2P where there is none: " +
	"turn ACS off and boot with iommu=pt, or update the driver (goccl doctor says which); NCCL_P2P_DISABLE=1 does without P2P"

// BrokenError says that P2P does not work, although the driver offers it. Any other
// error of this package leaves that open.
type BrokenError string

func (e BrokenError) Error() string { return string(e) }

// Target is a pattern in one GPU's memory, for another to load and overwrite.
type Target struct {
	// File and Seed go to Prober.Run, in any process.
	File *os.File
	Seed uint64

	device *cuda.Device
	stream cuda.Stream
	memory *cuda.Shared
}

// NewTarget uses s, on which no kernel may wait, for its copies.
func NewTarget(d *cuda.Device, s cuda.Stream) (*Target, error) {
	memory, err := d.NewShared(Bytes)
	if err != nil {
		return nil, err
	}
	t := &Target{Seed: rand.Uint64(), device: d, stream: s, memory: memory}
	if err = write(d, s, memory.Ptr, t.Seed); err == nil {
		t.File, err = devmem.Export(memory)
	}
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	return t, nil
}

// Check follows a Run that succeeded, and says whether its stores have arrived.
func (t *Target) Check() error { return verify(t.device, t.stream, t.memory.Ptr, ^t.Seed, "stored") }

// Close is safe even if a kernel is stuck on the target, whose mapping keeps it alive.
func (t *Target) Close() error { return errors.Join(t.File.Close(), t.memory.Close()) }

// The host makes and checks a pattern in pieces.
const pieceWords = 32 << 10

// word differs from place to place, so data that lands at a wrong address shows.
func word(seed uint64, index int) uint64 { return (seed ^ uint64(index)) * 0x9e3779b97f4a7c15 }

//go:norace
func write(d *cuda.Device, s cuda.Stream, to cuda.Ptr, seed uint64) error {
	piece := make([]uint64, pieceWords)
	for first := 0; first < Bytes/8; first += pieceWords {
		for i := range piece {
			piece[i] = word(seed, first+i)
		}
		if err := d.Write(to+cuda.Ptr(8*first), hostmem.AsBytes(piece), s); err != nil {
			return err
		}
	}
	return nil
}

//go:norace
func verify(d *cuda.Device, s cuda.Stream, at cuda.Ptr, seed uint64, verb string) error {
	piece := make([]uint64, pieceWords)
	wrong, zeros, earliest := 0, 0, 0
	for first := 0; first < Bytes/8; first += pieceWords {
		if err := d.Read(hostmem.AsBytes(piece), at+cuda.Ptr(8*first), s); err != nil {
			return err
		}
		for i, got := range piece {
			if got == word(seed, first+i) {
				continue
			}
			if wrong++; wrong == 1 {
				earliest = first + i
			}
			if got == 0 {
				zeros++
			}
		}
	}
	switch {
	case wrong == 0:
		return nil
	case zeros == Bytes/8:
		return BrokenError(fmt.Sprintf("the %d MiB that a kernel %s arrived as zeros", Bytes>>20, verb))
	case wrong == Bytes/8:
		return BrokenError(fmt.Sprintf("none of the %d MiB that a kernel %s arrived", Bytes>>20, verb))
	}
	return BrokenError(fmt.Sprintf("%d bytes of the %d MiB that a kernel %s arrived wrong, from offset %d", 8*wrong, Bytes>>20, verb, 8*earliest))
}
