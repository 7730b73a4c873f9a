package harness

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/goccl/goccl/comm"
)

// noteBytes is the room for one rank's value in Share.
const noteBytes = 512

// Share returns the values that all ranks passed, in rank order. They travel as
// JSON in the kind of memory under test, which may be all that the transport carries.
func (r *Rank) Share[T any](ctx context.Context, value T) ([]T, error) {
	text, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	if len(text) > noteBytes {
		return nil, fmt.Errorf("%s is over %d bytes long", text, noteBytes)
	}
	notes, err := r.exchange(ctx, text)
	if err != nil {
		return nil, err
	}
	values := make([]T, r.Size())
	for rank := range values {
		note := bytes.TrimRight(notes[rank*noteBytes:][:noteBytes], "\x00")
		if err := json.Unmarshal(note, &values[rank]); err != nil {
			return nil, fmt.Errorf("AllReduce damaged the figures of rank %d: %w", rank, err)
		}
	}
	return values, nil
}

// exchange sums buffers that are zero but for each rank's own note.
func (r *Rank) exchange(ctx context.Context, text []byte) ([]byte, error) {
	total, at := r.Size()*noteBytes, r.Rank()*noteBytes
	all := r.notes.slice(0, total)
	if err := all.set(0); err != nil {
		return nil, err
	}
	if err := all.slice(at, at+len(text)).store(text); err != nil {
		return nil, err
	}
	if err := r.reduceNotes(ctx, all.buffer(comm.TypeUint8), comm.Sum); err != nil {
		return nil, err
	}
	notes := make([]byte, 0, total)
	for at := 0; at < total; at += tileBytes {
		part, err := all.slice(at, min(at+tileBytes, total)).load()
		if err != nil {
			return nil, err
		}
		notes = append(notes, part...)
	}
	return notes, nil
}

// keepGreatest replaces each value by the greatest that any rank has there.
func (r *Rank) keepGreatest(ctx context.Context, values []float64) error {
	for chunk := range slices.Chunk(values, leastAllocation/8) {
		b, err := binary.Append(nil, binary.NativeEndian, chunk)
		if err != nil {
			return err
		}
		m := r.notes.slice(0, len(b))
		if err := m.store(b); err != nil {
			return err
		}
		if err := r.reduceNotes(ctx, m.buffer(comm.TypeFloat64), comm.Max); err != nil {
			return err
		}
		if b, err = m.load(); err != nil {
			return err
		}
		if _, err := binary.Decode(b, binary.NativeEndian, chunk); err != nil {
			return err
		}
	}
	return nil
}

// reduceNotes makes one call outside the buffers under test, and waits for every rank to finish it.
func (r *Rank) reduceNotes(ctx context.Context, b comm.Buffer, op comm.Op) error {
	l := loop{Rank: r, turns: []iteration{{calls: []comm.Call{comm.AllReduce(b, b, op)}}}}
	_, err := r.clock(ctx, func() error { return l.complete(ctx, 1) })
	return err
}
