package p2p

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/transport"
)

// The notes between sharers. The second word is the region's ID.
const (
	noteMap    = iota + 1 // with its size and its file
	noteMapped            // with its address, or 0
	noteUnmap
)

// sharer maps allocations into the peer, and the peer's into us. It answers
// from a goroutine, because our rank may be waiting for the peer's kernel.
type sharer struct {
	device  *cuda.Device
	conn    *transport.FileConn
	replies chan transport.Note
	served  chan struct{}
	unmaps  sync.WaitGroup
	imports map[uint64]*cuda.Shared // serve's, until served is closed

	mu      sync.Mutex
	exports map[uint64]*export
}

type export struct {
	address cuda.Ptr // in the peer
	unwatch func()
}

func newSharer(d *cuda.Device, conn *transport.FileConn) *sharer {
	s := &sharer{
		device: d, conn: conn, replies: make(chan transport.Note, 1), served: make(chan struct{}),
		imports: map[uint64]*cuda.Shared{}, exports: map[uint64]*export{},
	}
	go s.serve()
	return s
}

// share returns 0 if the peer cannot map r, whose data is then staged.
func (s *sharer) share(ctx context.Context, r *devmem.Region) (cuda.Ptr, error) {
	s.mu.Lock()
	e := s.exports[r.ID]
	s.mu.Unlock()
	if e != nil {
		return e.address, nil
	}
	file, err := devmem.Export(r.Shared)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	if err := s.conn.Put(transport.Note{noteMap, r.ID, uint64(r.Size)}, file); err != nil {
		return 0, err
	}
	select {
	case reply := <-s.replies:
		s.mu.Lock()
		defer s.mu.Unlock()
		s.exports[r.ID] = &export{cuda.Ptr(reply[2]), r.OnFree(func() { s.unshare(r.ID) })}
		return cuda.Ptr(reply[2]), nil
	case <-s.served:
		return 0, errors.New("the peer has closed the link")
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

func (s *sharer) unshare(id uint64) {
	s.mu.Lock()
	delete(s.exports, id)
	s.mu.Unlock()
	_ = s.conn.Put(transport.Note{noteUnmap, id}, nil) // a peer that has gone holds nothing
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
			err = s.conn.Put(transport.Note{noteMapped, id, uint64(s.mapRegion(id, int(note[2]), file))}, nil)
		case noteMapped:
			s.replies <- note
		case noteUnmap:
			if shared := s.imports[id]; shared != nil {
				delete(s.imports, id)
				// The driver may first wait for a kernel that waits for our next answer.
				s.unmaps.Go(func() { shared.Close() })
			}
		}
		if err != nil {
			return
		}
	}
}

func (s *sharer) mapRegion(id uint64, size int, file *os.File) cuda.Ptr {
	if file == nil {
		return 0
	}
	shared, err := devmem.Import(s.device, file, size)
	if err != nil {
		return 0
	}
	s.imports[id] = shared
	return shared.Ptr
}

func (s *sharer) close() error {
	s.mu.Lock()
	for _, e := range s.exports {
		e.unwatch()
	}
	s.mu.Unlock()
	err := s.conn.Close()
	<-s.served
	s.unmaps.Wait()
	for _, shared := range s.imports {
		err = errors.Join(err, shared.Close())
	}
	return err
}
