package comm

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
)

// family is what a rank's first communicator and all that descend from it have in common.
type family struct {
	job     *planner.Job // the first one's, as is
	rank    int
	ordinal atomic.Int64 // of the GPU; -1 until chosen
	// divided is set by the first Split. Until then the first has everything.
	divided atomic.Bool
	spares  engine.Spares
	heap    devmem.Heap
	lobby   engine.Lobby
	board   board

	sighting  sync.Mutex
	sightings map[bool]sighting // by whether NVML was asked

	mu           sync.Mutex // guards the following
	members      int
	total, taken planner.Allowance
}

var errSpent = errors.New("the open communicators have left no room for another")

const (
	// No communicator of several gets more than this part of anything.
	largestPart = 6
	// This part of everything goes out only in the least amounts, so that it lasts for hundreds.
	reservedPart = 4
	// The least amount is this part of what is free, or leastBytes.
	leastPart  = 256
	leastBytes = 16 << 10
)

func newFamily(rank, device int) *family {
	f := &family{rank: rank, members: 1, sightings: map[bool]sighting{}}
	f.total = planner.Allowance{Host: planner.ScratchBytes, Device: planner.ScratchBytes}
	f.ordinal.Store(int64(device))
	f.lobby.Places = func() int {
		f.mu.Lock()
		defer f.mu.Unlock()
		return min(f.lobbyBlocks(), f.total.Blocks-f.taken.Blocks) / engine.GuestLanes
	}
	return f
}

func (f *family) lobbyBlocks() int { return max(engine.GuestLanes, f.total.Blocks/reservedPart) }

// countBlocks gives the rank its part of a GPU, given those of the whole job.
func (f *family) countBlocks(gpus []planner.GPU) {
	f.divideBlocks(gpus[f.rank], func(rank int) bool { return gpus[rank].UUID == gpus[f.rank].UUID })
}

// guessBlocks serves while the whole job's GPUs are unknown: any rank whose
// kernels can run beside ours may be on our GPU.
func (f *family) guessBlocks(own planner.GPU) {
	f.mu.Lock()
	known := f.total.Blocks > 0
	f.mu.Unlock()
	if self := &f.job.Members[f.rank]; !known {
		f.divideBlocks(own, func(rank int) bool {
			m := &f.job.Members[rank]
			return m.Process == self.Process || own.MPS && m.Machine == self.Machine
		})
	}
}

func (f *family) divideBlocks(own planner.GPU, tenant func(rank int) bool) {
	tenants := 0
	for rank := range f.job.Size() {
		if tenant(rank) {
			tenants++
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.total.Blocks = max(f.total.Blocks, int(own.ResidentBlocks)/tenants)
}

// A bid is what a rank would give a new communicator, and the most that it can.
type bid struct{ Offer, Free planner.Allowance }

func (b bid) with(other bid) bid { return bid{b.Offer.Min(other.Offer), b.Free.Min(other.Free)} }

func (b bid) covers(share planner.Allowance) bool { return b.Free.Min(share) == share }

// bid holds its offer back from other bids until it is withdrawn.
func (f *family) bid(device bool) bid {
	f.mu.Lock()
	defer f.mu.Unlock()
	free := f.total.Plus(-1, f.taken)
	free = planner.Allowance{Host: max(0, free.Host), Device: max(0, free.Device), Blocks: max(0, free.Blocks)}
	bytes := func(free, total int) int {
		return max(leastBytes, free/leastPart, min(total/largestPart, (free-total/reservedPart)/2))
	}
	offer := planner.Allowance{Host: bytes(free.Host, f.total.Host)}
	if device {
		offer.Device = bytes(free.Device, f.total.Device)
		if spare := free.Blocks - f.lobbyBlocks(); spare >= engine.GuestLanes {
			offer.Blocks = max(engine.GuestLanes, min(f.total.Blocks/largestPart, spare/2))
		}
	}
	f.taken = f.taken.Plus(1, offer)
	return bid{offer, free}
}

func (f *family) withdraw(b bid) { f.giveBack(b.Offer) }

func (f *family) giveBack(share planner.Allowance) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.taken = f.taken.Plus(-1, share)
}

func (f *family) take(share planner.Allowance) {
	_ = f.change(0, share) // a spare link that does not close cleanly is gone all the same
}

// takeHost takes host scratch beyond a member's share, if there is so much left.
func (f *family) takeHost(bytes int) bool {
	f.mu.Lock()
	room := f.total.Host - f.taken.Host
	if !f.divided.Load() { // the first member has not counted its own
		room -= planner.HostScratchBytes()
	}
	if bytes <= room {
		f.taken.Host += bytes
	}
	f.mu.Unlock()
	f.take(planner.Allowance{}) // spare links give way
	return bytes <= room
}

func (f *family) add() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.members++
}

func (f *family) leave(share planner.Allowance) error {
	return f.change(-1, planner.Allowance{}.Plus(-1, share))
}

// change keeps the spare links within what no member has, and drops them with the last member.
func (f *family) change(members int, taken planner.Allowance) error {
	f.mu.Lock()
	f.members, f.taken = f.members+members, f.taken.Plus(1, taken)
	room := f.total.Host - f.taken.Host
	if f.members == 0 {
		room = 0
	}
	f.mu.Unlock()
	return f.spares.Trim(room, planner.HostLinkBytes)
}
