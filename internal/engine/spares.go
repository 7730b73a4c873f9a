package engine

import (
	"context"
	"errors"
	"hash/fnv"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/transport"
)

const (
	// maxSpares bounds the descriptors and mappings of links that nobody uses.
	maxSpares = 256
	// markLimit is how long a spare link may take to carry a message.
	markLimit = time.Second
)

// Spares keeps the host links of a rank's closed communicators for its later
// ones. A link changes hands only if both ends have kept it and find it empty.
type Spares struct {
	mu    sync.Mutex
	links []spare // oldest first
}

// linkUse is what a link can serve.
type linkUse struct {
	jobPeer, slotBytes int
	// role keeps apart the links that a pair makes at the same time.
	role int
}

// forCollectives is the role that is not a transfer's direction.
const forCollectives = -1

type spare struct {
	linkUse
	name string // the same at both ends
	link transport.Link
	kind config.Transports
}

func (s *Spares) put(link spare) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.links = append(s.links, link)
}

// take returns the link that the peer takes too, if it has the same ones.
func (s *Spares) take(use linkUse) (first spare) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at := -1
	for i, l := range s.links {
		if l.linkUse == use && (at < 0 || l.name < first.name) {
			at, first = i, l
		}
	}
	if at >= 0 {
		s.links = slices.Delete(s.links, at, at+1)
	}
	return first
}

// Trim closes the oldest links until the rest fit in room. A link takes
// bytes(its slot size).
func (s *Spares) Trim(room int, bytes func(slotBytes int) int) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.links {
		room -= bytes(l.slotBytes)
	}
	for len(s.links) > maxSpares || len(s.links) > 0 && room < 0 {
		room, err = room+bytes(s.links[0].slotBytes), errors.Join(err, s.links[0].link.Close())
		s.links = slices.Delete(s.links, 0, 1)
	}
	return err
}

// inherit returns a spare link that both ends agree on, or else one without a link.
func (h *Host) inherit(ctx context.Context, pair transport.Pair, use linkUse) (spare, error) {
	pair.Topic += "/spare"
	ours := h.Spares.take(use)
	theirs, err := pair.Swap(ctx, ours.name)
	if ours.link == nil {
		return ours, err
	}
	if err == nil && theirs == ours.name {
		var bothEmpty bool
		empty := h.provesEmpty(ctx, ours.link, h.Name+pair.Topic)
		if bothEmpty, err = pair.Swap(ctx, empty); err == nil && empty && bothEmpty {
			return ours, nil
		}
	}
	return spare{}, errors.Join(err, ours.link.Close())
}

// provesEmpty has both ends send a mark through each of the link's queues. Nothing
// is left in a queue whose next message is the mark. If one end finds no room for
// its mark, the other finds an older message.
func (h *Host) provesEmpty(ctx context.Context, link transport.Link, occasion string) bool {
	hash := fnv.New64a()
	hash.Write([]byte(occasion))
	mark, queues, empty := hash.Sum64(), []transport.Queue{link}, true
	if mapper, ok := link.(transport.Mapper); ok {
		queues, empty = append(queues, mapper.Signals()), !mapper.Guard().Revoked()
	}
	for _, q := range queues {
		room, _ := q.Reserve(1)
		empty = room != nil && q.Commit(mark) == nil && empty
	}
	ctx, cancel := context.WithTimeout(ctx, markLimit)
	defer cancel()
	for _, q := range queues {
		empty = empty && h.await(ctx, func() (bool, error) {
			msg, err := q.Peek(mark, 1)
			if msg != nil {
				q.Release()
			}
			return msg != nil, err
		}) == nil
	}
	return empty
}
