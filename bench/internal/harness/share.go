package harness

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"

	"github.com/goccl/goccl/comm"
)

// noteBytes is the room for one rank's value in Share.
const noteBytes = 512

// Share returns the values that all ranks passed, in rank order. They travel as
// JSON in the kind of memory under test, which may be all that the transport carries.
func Share[T any](ctx context.Context, r *Rank, value T) ([]T, error) {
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
	if err := r.meet(ctx); err != nil {
		return nil, err
	}
	b := all.buffer(comm.TypeUint8)
	if err := r.once(ctx, &AllReduce, window{dst: b, src: b}, comm.Sum); err != nil {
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
