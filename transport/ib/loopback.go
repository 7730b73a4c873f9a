package ib

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/internal/verbs"
)

// store is a word for an address on the GPU.
type store struct{ address, word uint64 }

// loopback is a queue pair that is connected to itself. Through it the host reaches
// an inbox on the GPU without the driver, whose queues may be held up by a waiting kernel.
type loopback struct {
	cq      *verbs.CQ
	qp      *verbs.QP
	page    []byte
	pageMR  *verbs.MR
	gpuKey  uint32
	cleanup []func() error
}

// newLoopback takes the port and the GID of way.
func newLoopback(n *nic, way verbs.Path, own portState, target *verbs.MR) (_ *loopback, err error) {
	l := &loopback{gpuKey: target.RemoteKey}
	defer func() {
		if err != nil {
			err = errors.Join(err, l.close())
		}
	}()
	if l.page, err = hostmem.Private(pageBytes); err != nil {
		return nil, err
	}
	l.cleanup = append(l.cleanup, func() error { return hostmem.Unmap(l.page) })
	if l.pageMR, err = n.register(l.page, verbs.LocalWrite); err != nil {
		return nil, err
	}
	l.cleanup = append(l.cleanup, l.pageMR.Close)
	if l.cq, err = n.NewCQ(sendDepth); err != nil {
		return nil, err
	}
	l.cleanup = append(l.cleanup, l.cq.Close)
	if l.qp, err = n.NewQP(l.cq, sendDepth, 1); err != nil {
		return nil, err
	}
	l.cleanup = append(l.cleanup, l.qp.Close)
	self := slices.IndexFunc(own.GIDs, func(g verbs.GID) bool { return int(g.Index) == way.GIDIndex })
	way.PeerGID, way.PeerLID = own.GIDs[self].Raw, own.LID
	return l, l.qp.Connect(way, l.qp.Name)
}

// read returns a word, once all that the NIC has written to the GPU is there: on PCIe, a
// read cannot pass the writes before it.
func (l *loopback) read(address uint64) (uint64, error) {
	word := &hostmem.As[uint64](l.page)[0]
	*word = 0
	l.add(verbs.Read, 0, address)
	err := l.run()
	return *word, err
}

func (l *loopback) write(stores []store) error {
	for batch := range slices.Chunk(stores, sendDepth) {
		for i, s := range batch {
			hostmem.As[uint64](l.page)[i] = s.word
			l.add(verbs.Write, i, s.address)
		}
		if err := l.run(); err != nil {
			return err
		}
	}
	return nil
}

func (l *loopback) add(op verbs.Opcode, word int, address uint64) {
	l.qp.Add(verbs.Work{Op: op, Local: hostmem.Address(l.page[8*word:]), Bytes: 8, LocalKey: l.pageMR.LocalKey, Remote: address, RemoteKey: l.gpuKey})
}

func (l *loopback) run() error {
	if err := l.qp.Post(); err != nil {
		return err
	}
	for b := (spin.Backoff{}); ; b.Pause() {
		switch done, _, err := l.cq.Poll(); {
		case err != nil:
			return err
		case len(done) > 0:
			return done[0].Err()
		case b.Waited > probeLimit:
			return fmt.Errorf("the NIC did not reach the GPU within %v", probeLimit)
		}
	}
}

func (l *loopback) close() (err error) {
	for _, f := range slices.Backward(l.cleanup) {
		err = errors.Join(err, f())
	}
	return err
}
