package tcp

import (
	"encoding/binary"
	"slices"

	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// A receiver applies the frames of the peer's sender to our inbox.
type receiver struct {
	flow
	ready bool // the wire may have more

	geometry gpu.Geometry
	in       []byte
	lines    []byte // where a message in lines gathers
	begun    []byte // the start of a frame

	// The frame whose payload is arriving, if open.
	open    bool
	write   mirror.Write
	slot    []byte
	missing []byte
}

// turn makes one read, which takes the rest of a payload straight to its slot, and what follows to buffer.
func (r *receiver) turn(buffer []byte) (moved bool, _ error) {
	held := copy(buffer, r.begun)
	n, readErr := r.wire.receive(r.missing, buffer[held:])
	direct := min(n, len(r.missing))
	r.missing = r.missing[direct:]
	rest, err := r.apply(buffer[:held+n-direct])
	if err != nil {
		return true, err
	}
	r.begun = append(r.begun[:0], rest...)
	return n > 0, readErr
}

// apply returns what is left of data, which is less than a frame.
func (r *receiver) apply(data []byte) ([]byte, error) {
	for {
		n := copy(r.missing, data)
		if r.missing, data = r.missing[n:], data[n:]; len(r.missing) > 0 {
			return nil, nil
		}
		if r.open {
			if r.write.Lines() {
				mirror.StoreLines(r.slot, r.lines)
			}
			r.write.Apply(r.geometry, r.in)
		}
		if r.open = len(data) >= frameBytes; !r.open {
			return data, nil
		}
		r.write = mirror.Write{
			Index: binary.LittleEndian.Uint32(data), Kind: binary.LittleEndian.Uint32(data[4:]),
			Value: binary.LittleEndian.Uint64(data[8:]), Length: binary.LittleEndian.Uint64(data[16:]),
		}
		if r.write.Kind == frameGoodbye {
			return nil, errGoodbye
		}
		offset, bytes, err := r.write.Payload(r.geometry)
		if err != nil {
			return nil, err
		}
		r.slot, data = r.in[offset:][:bytes], data[frameBytes:]
		if r.missing = r.slot; r.write.Lines() {
			r.lines = slices.Grow(r.lines[:0], bytes)[:bytes]
			r.missing = r.lines
		}
	}
}
