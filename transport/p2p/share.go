package p2p

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/transport"
)

// The notes between sharers. The second word is the region's ID.
const (
	noteMap    = iota + 1 // with its size, and its file or its IPC handle
	noteMapped            // with its address, or 0
	noteUnmap
	noteUnmapped
)

// A peer may be frozen, or its driver may wait for a kernel that waits for our
// next call. So we wait only this long for it to map and to unmap.
const (
	mapLimit   = 5 * time.Second
	unmapLimit = time.Second
)

// sharer maps allocations into the peer, and the peer's into us. It answers
// from a goroutine, because our rank may be waiting for the peer's kernel.
type sharer struct {
	device      *cuda.Device
	conn        *transport.FileConn
	sameProcess bool
	served      chan struct{}
	unmaps      sync.WaitGroup

	mu      sync.Mutex
	exports map[uint64]*export
	leaving map[uint64]*export      // those that the peer has been told to unmap
	imports map[uint64]func() error // how to unmap each; nil once closing
}

type export struct {
	address          cuda.Ptr // in the peer; set before mapped is closed
	mapped, unmapped chan struct{}
	unwatch          func()
	legacy           bool      // its owner should not free it while the peer has it mapped
	due              time.Time // of unmapped
}

func newSharer(d *cuda.Device, conn *transport.FileConn, sameProcess bool) *sharer {
	s := &sharer{
		device: d, conn: conn, sameProcess: sameProcess, served: make(chan struct{}),
		exports: map[uint64]*export{}, leaving: map[uint64]*export{}, imports: map[uint64]func() error{},
	}
	go s.serve()
	return s
}

// share returns 0 if the peer cannot map r, whose data is then staged.
func (s *sharer) share(ctx context.Context, r *devmem.Region) (cuda.Ptr, error) {
	if r.Legacy() && s.sameProcess || r.Stale() {
		return 0, nil
	}
	e, err := s.offer(r)
	if err != nil {
		return 0, err
	}
	select {
	case <-e.mapped:
		return e.address, nil
	case <-time.After(mapLimit):
		return 0, nil
	case <-s.served:
		return 0, errors.New("the peer has closed the link")
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

// offer asks the peer to map r, unless it has been asked.
func (s *sharer) offer(r *devmem.Region) (_ *export, err error) {
	s.mu.Lock()
	e, known := s.exports[r.ID]
	if !known {
		e = &export{mapped: make(chan struct{}), unmapped: make(chan struct{}), legacy: r.Legacy()}
		e.unwatch = r.OnFree(func() { s.await(s.unshare(r.ID)) })
		s.exports[r.ID] = e
	}
	s.mu.Unlock()
	if known {
		return e, nil
	}
	var file *os.File
	if !r.Legacy() {
		if file, err = devmem.Export(r.Shared); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	note := transport.Note{noteMap, r.ID, uint64(r.Size)}
	copy(note[3:], r.Handle[:])
	return e, s.conn.Put(note, file)
}

// unshare tells the peer to unmap a region, and returns its export if that is worth awaiting.
func (s *sharer) unshare(id uint64) *export {
	s.mu.Lock()
	e := s.exports[id]
	if e == nil {
		s.mu.Unlock()
		return nil
	}
	// A peer that is late with one is late with all: it gets no more time.
	e.due = time.Now().Add(unmapLimit)
	for _, other := range s.leaving {
		if other.due.Before(e.due) {
			e.due = other.due
		}
	}
	delete(s.exports, id)
	if e.legacy {
		s.leaving[id] = e
	}
	s.mu.Unlock()
	// A frozen peer's socket fills up, and one that has gone holds nothing.
	go func() { _ = s.conn.Put(transport.Note{noteUnmap, id}, nil) }() // ends with conn
	if !e.legacy {
		return nil
	}
	return e
}

func (s *sharer) await(e *export) {
	if e == nil {
		return
	}
	select {
	case <-e.unmapped:
	case <-s.served:
	case <-time.After(time.Until(e.due)):
	}
}

func (s *sharer) serve() {
	defer close(s.served)
	// The peer must not wait for an answer that will not come.
	defer func() { _ = s.conn.CloseWrite() }()
	for {
		note, file, err := s.conn.Get()
		if err != nil {
			return
		}
		switch id := note[1]; note[0] {
		case noteMap:
			if s.conn.Put(transport.Note{noteMapped, id, uint64(s.mapRegion(&note, file))}, nil) != nil {
				return
			}
		case noteUnmap:
			s.unmapRegion(id)
		default:
			s.answered(&note)
		}
	}
}

func (s *sharer) answered(note *transport.Note) {
	s.mu.Lock()
	defer s.mu.Unlock()
	id := note[1]
	if e := s.exports[id]; e != nil && note[0] == noteMapped {
		select {
		case <-e.mapped: // the first answer stands
		default:
			e.address = cuda.Ptr(note[2])
			close(e.mapped)
		}
	}
	if e := s.leaving[id]; e != nil && note[0] == noteUnmapped {
		delete(s.leaving, id)
		close(e.unmapped)
	}
}

func (s *sharer) mapRegion(note *transport.Note, file *os.File) cuda.Ptr {
	ptr, unmap, err := s.open(note, file)
	if err != nil {
		return 0
	}
	s.mu.Lock()
	closing := s.imports == nil
	if !closing {
		s.imports[note[1]] = unmap
	}
	s.mu.Unlock()
	if closing {
		_ = unmap() // nothing has used it
		return 0
	}
	return ptr
}

func (s *sharer) open(note *transport.Note, file *os.File) (_ cuda.Ptr, unmap func() error, _ error) {
	if file == nil {
		return devmem.Open(s.device, cuda.IPCHandle(note[3:]))
	}
	shared, err := devmem.Import(s.device, file, int(note[2]))
	if err != nil {
		return 0, nil, err
	}
	return shared.Ptr, shared.Close, nil
}

func (s *sharer) unmapRegion(id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.imports == nil {
		return // the end of the link is the answer
	}
	unmap := s.imports[id]
	delete(s.imports, id)
	// The driver may first wait for a kernel that waits for our next answer.
	s.unmaps.Go(func() {
		if unmap != nil {
			_ = unmap() // it fails only in a context that has crashed
		}
		_ = s.conn.Put(transport.Note{noteUnmapped, id}, nil) // a peer that has gone waits for nothing
	})
}

// close unmaps before it hangs up, which thus tells the peer that we hold nothing.
func (s *sharer) close() (err error) {
	s.mu.Lock()
	imports := s.imports
	s.imports = nil
	var legacy []uint64
	for id, e := range s.exports {
		defer e.unwatch() // until then Deregister waits for the peer too
		if e.legacy {
			legacy = append(legacy, id)
		}
	}
	s.mu.Unlock()
	for _, unmap := range imports {
		err = errors.Join(err, unmap())
	}
	var leaving []*export
	for _, id := range legacy {
		leaving = append(leaving, s.unshare(id))
	}
	for _, e := range leaving {
		s.await(e)
	}
	_ = s.conn.SetWriteDeadline(time.Now()) // frees the answers to a frozen peer
	s.unmaps.Wait()
	err = errors.Join(err, s.conn.Close())
	<-s.served
	return err
}
