package ib

import (
	"errors"
	"fmt"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// A kernel may lend the NICs its buffers. Each lane names its output as it starts, and
// each message says where its payload lies and where in the peer's output it belongs. A
// lane does not end before we have returned its buffers.

// noteOutput follows the kinds of mirror.Write. index: the lane; value: the tag; exposed,
// length and keys: the buffer; credit: the moves so far.
const noteOutput = mirror.Kinds

const (
	// A lane tells of so many outputs between two messages that it consumes. The first
	// may be that of a call which was over before we looked.
	outputsPerCredit = 2
	// So the peer has yet to accept at most this many.
	outputWindow = outputsPerCredit * (plan.Depth + 1)
)

var errWithdrawn = errors.New("a call has failed, and taken its buffers back")

// loans is the relay's account of one lane.
type loans struct {
	*gpu.Inbox // in the stand-in

	messages uint32
	lastNote uint64 // of the last message, until that is returned
	// seen is the last TargetTag, and exposed the last that the peer was told of.
	seen, exposed uint64
	credit, told  uint64 // that many outputs at this credit
	theirs        header
}

// lend implements transport.DeviceLink.Lend.
func (r *relay) lend(region *devmem.Region) (roles uint64) {
	var devices []string
	if r.mu.Lock(); r.rails != nil {
		for _, rail := range r.rails.all {
			devices = append(devices, rail.port.Device)
		}
	}
	r.mu.Unlock() // earlier calls go on meanwhile
	if len(devices) == 0 {
		return 0
	}
	buffer := adoptBuffer(region, r.gpu)
	for _, device := range devices {
		if !buffer.reaches(device) {
			if r.config.Strict {
				r.spec.Broken(r.pair.Peer, fmt.Errorf("%s cannot register some memory of AllocDevice or Register, and %w to copying", device, transport.ErrStrict))
				return 0
			}
			r.warn("a NIC cannot register some memory of AllocDevice or Register, which is therefore copied; " +
				"the GPU's BAR1 may be full, or the memory was not made for GPUDirect RDMA")
			return 0
		}
	}
	if r.gpu.outbox == 0 { // the NICs are not to read the GPU
		return 1 << plan.Output
	}
	return 1<<plan.Input | 1<<plan.Output
}

// withdraw implements transport.DeviceLink.Withdraw.
func (r *relay) withdraw() {
	r.withdrawn.Store(true)
	r.wake()
	<-r.done
}

// recall ends the link. Only then does it let go of the lanes that wait for their buffers.
func (r *relay) recall() {
	r.standby.hangUp()
	r.stop()
	for i := range r.lanes {
		r.lanes[i].Returned.Store(gpu.AllReturned)
	}
}

// The rest needs the lock.

// expose tells the peer of the outputs that lanes have named. It fails if a lane has failed.
func (r *relay) expose() error {
	for i := range r.lanes {
		l := &r.lanes[i]
		if l.Closed.Load() != 0 {
			return errWithdrawn
		}
		if credit := l.Credit.Load(); credit != l.credit {
			l.credit, l.told = credit, 0
		}
		// If the words after the tag are a later call's, then the tag's call has had all its messages.
		tag := l.TargetTag.Load()
		if tag == l.seen || l.told == outputsPerCredit {
			continue
		}
		l.seen = tag
		target := cuda.Ptr(l.Target.Load())
		buffer := bufferAt(target)
		if buffer == nil {
			continue
		}
		if _, remote, ok := r.rails.keys(buffer.on); ok {
			l.exposed, l.told = tag&gpu.LandedBits, l.told+1
			r.queue(header{
				kind: noteOutput, index: uint32(i), value: l.exposed, credit: uint64(r.moves),
				exposed: uint64(target), length: min(l.TargetBytes.Load(), buffer.room(target)), keys: remote,
			}, detour{})
		}
	}
	return nil
}

// follow returns the detour of a bulk message, and notes in h whether it is aimed.
func (r *relay) follow(l *loans, h *header) (d detour, err error) {
	words := &l.Detours[h.value%plan.Depth]
	source, aim, size := cuda.Ptr(words.Source.Load()), words.Aim.Load(), uint64(h.size)
	switch {
	case source == r.outPtr+cuda.Ptr(h.at):
	case r.gpu != nil && source == r.gpu.outbox+cuda.Ptr(h.at):
		d.onGPU = source
	default:
		if d.onGPU, d.buffer = source, bufferAt(source); d.buffer == nil || d.buffer.room(source) < size {
			return d, fmt.Errorf("the memory at %#x was freed or deregistered while a call was using it", source)
		}
		r.lent++
	}
	if t := &l.theirs; aim != 0 && t.value == h.value&gpu.LandedBits && t.credit == uint64(r.moves) && aim-1+size <= t.length {
		h.aimed, d.target, d.targetKeys = true, t.exposed+aim-1, t.keys
	}
	return d, nil
}

// land returns the tag that tells the kernel that an aimed message is in its place.
func (r *relay) land(w mirror.Write) (uint64, error) {
	if w.Kind != mirror.Message || r.lanes[w.Index].exposed != w.Value&gpu.LandedBits {
		return 0, errors.New("a message was aimed at a buffer that is not exposed")
	}
	r.landed++
	return w.Value ^ gpu.LandedBits, nil
}

// giveBack tells the lanes which of their messages have reached the peer's NIC.
func (r *relay) giveBack() {
	for i := range r.lanes {
		if l := &r.lanes[i]; l.lastNote != 0 && l.lastNote <= r.settled {
			r.returned, l.lastNote = max(r.returned, l.lastNote), 0
			l.Returned.Store(uint64(l.messages))
		}
	}
}
