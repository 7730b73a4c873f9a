package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/transport"
)

// An offer is, for src and then dst, a region's ID (0 for private memory), an
// offset and a length. A region's file goes over the socket before its first offer.
const placeBytes = transport.OfferBytes / 2

// grace is how long a failing rank gives a peer to leave its buffers, before
// it takes the peer for frozen.
const grace = 50 * time.Millisecond

type lender struct {
	finders [2]hostmem.Finder
	lent    [2]*hostmem.Region // by the latest offer
	known   [2]*hostmem.Region // recent keys of sent
	sent    map[*hostmem.Region]bool
}

type borrower struct {
	recent [2]struct {
		id   uint64
		data []byte
	}
	mapped map[uint64][]byte
}

func (l *hostLink) Offer(offer, src, dst []byte) (srcLent, dstLent bool, err error) {
	if err = l.lend(0, offer[:placeBytes], src); err == nil {
		err = l.lend(1, offer[placeBytes:], dst)
	}
	return l.lent[0] != nil, l.lent[1] != nil, err
}

func (l *hostLink) lend(i int, place, buffer []byte) error {
	var r *hostmem.Region
	if buffer != nil {
		r = l.finders[i].Find(buffer)
	}
	if l.lent[i] = r; r == nil {
		binary.NativeEndian.PutUint64(place, 0)
		return nil
	}
	if l.known[i] != r && !l.sent[r] {
		maps.DeleteFunc(l.sent, func(old *hostmem.Region, _ bool) bool { return old.Freed() })
		if err := l.conn.Put(transport.Note{r.ID}, r.File); err != nil {
			return err
		}
		l.sent[r] = true
	}
	l.known[i] = r
	binary.NativeEndian.PutUint64(place, r.ID)
	binary.NativeEndian.PutUint64(place[8:], uint64(r.Offset(buffer)))
	binary.NativeEndian.PutUint64(place[16:], uint64(len(buffer)))
	return nil
}

func (l *hostLink) Accept(offer []byte) (src, dst []byte, err error) {
	if src, err = l.borrow(0, offer[:placeBytes]); err == nil {
		dst, err = l.borrow(1, offer[placeBytes:])
	}
	return src, dst, err
}

func (l *hostLink) borrow(i int, place []byte) ([]byte, error) {
	id := binary.NativeEndian.Uint64(place)
	if id == 0 {
		return nil, nil
	}
	recent := &l.recent[i]
	if recent.id != id {
		if l.mapped[id] == nil {
			if err := l.mapNext(id); err != nil {
				return nil, err
			}
		}
		recent.id, recent.data = id, hostmem.Data(l.mapped[id])
	}
	offset, n := binary.NativeEndian.Uint64(place[8:]), binary.NativeEndian.Uint64(place[16:])
	if offset > uint64(len(recent.data)) || n > uint64(len(recent.data))-offset {
		return nil, errors.New("the peer offered memory outside its allocation")
	}
	return recent.data[offset:][:n:n], nil
}

// mapNext maps the region whose file waits on the socket.
func (l *hostLink) mapNext(id uint64) error {
	if err := l.conn.SetReadDeadline(time.Now().Add(time.Minute)); err != nil {
		return err
	}
	note, file, err := l.conn.Get()
	if err != nil {
		return err
	}
	defer file.Close()
	if note[0] != id || file == nil {
		return fmt.Errorf("the peer offered allocation %d but sent %d", id, note[0])
	}
	mapping, err := hostmem.Map(file)
	if err != nil {
		return err
	}
	err = l.sweep()
	l.mapped[id] = mapping
	return err
}

// sweep drops the regions that the peer has freed. It keeps the recent ones,
// which a peer that failed may have freed while we use them.
func (l *hostLink) sweep() error {
	var err error
	for id, mapping := range l.mapped {
		if id != l.recent[0].id && id != l.recent[1].id && hostmem.FreedByOwner(mapping) {
			err = errors.Join(err, hostmem.Unmap(mapping))
			delete(l.mapped, id)
		}
	}
	return err
}

func (l *hostLink) Settle() error {
	for _, r := range l.lent {
		if r != nil && r.Detached() {
			return errors.New("a failed call of another communicator took the buffer's allocation out of shared memory")
		}
	}
	return nil
}

// Reclaim waits for a peer that only reads, too: on arm64 its loads of src may
// pass its look at the guard.
func (l *hostLink) Reclaim(dst []byte) error {
	if r := l.lent[1]; !l.PeerLeaves(grace) && r != nil && !l.conn.HungUp() {
		return r.Detach(dst)
	}
	return nil
}
