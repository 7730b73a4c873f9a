package p2p

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/p2p/probe"
)

// gpuID names a GPU to a peer, whose ordinals may differ.
type gpuID struct {
	UUID  [16]byte
	BusID string
}

// A proof is of one direction: whether our GPU's kernels can use another's memory.
// One link runs the probe, and the process's other links await its verdict.
type proof struct {
	done chan struct{}
	// These are set before done is closed. A proof that settles nothing is forgotten.
	settled bool
	broken  string
}

type way struct{ from, to gpuID }

var proofs = struct {
	sync.Mutex
	byWay map[way]*proof
}{byWay: map[way]*proof{}}

// claim returns the way's proof, and whether the caller must run it and then call end.
func (w way) claim() (_ *proof, ours bool) {
	proofs.Lock()
	defer proofs.Unlock()
	if p := proofs.byWay[w]; p != nil {
		return p, false
	}
	proofs.byWay[w] = &proof{done: make(chan struct{})}
	return proofs.byWay[w], true
}

func (w way) end(verdict error) {
	proofs.Lock()
	defer proofs.Unlock()
	p := proofs.byWay[w]
	if broken, ok := errors.AsType[probe.BrokenError](verdict); ok || verdict == nil {
		p.settled, p.broken = true, string(broken)
	} else {
		delete(proofs.byWay, w)
	}
	close(p.done)
}

// standing is what an end knows of its own direction.
type standing struct {
	Settled bool
	Broken  string
}

func (p *proof) await(ctx context.Context) (standing, error) {
	select {
	case <-p.done:
		return standing{p.settled, p.broken}, nil
	case <-ctx.Done():
		return standing{}, context.Cause(ctx)
	}
}

// examiner is one end of a link between two GPUs.
type examiner struct {
	Transport
	pair *transport.Pair
	spec *transport.DeviceSpec
	conn *transport.FileConn
	way  way
}

// prove succeeds at both ends if each GPU's kernels can use the other's memory. It
// reports whether there are two GPUs at all.
//
// The two ends may have given their probes to different links. So an end serves the
// peer's probe before it waits for its own.
func (t Transport) prove(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec, conn *transport.FileConn) (apart bool, _ error) {
	from := gpuID{spec.Device.UUID, spec.Device.BusID}
	to, err := p.Swap(ctx, from)
	if err != nil || to.UUID == from.UUID {
		return false, err
	}
	e := examiner{t, p, spec, conn, way{from, to}}
	for {
		proof, claimed := e.way.claim()
		verdict, err := e.round(ctx, claimed)
		if claimed {
			e.way.end(cmp.Or(verdict, err))
		}
		if err != nil {
			return true, err
		}
		ours, err := proof.await(ctx)
		if err != nil {
			return true, err
		}
		theirs, err := p.Swap(ctx, ours)
		switch {
		case err != nil:
			return true, err
		case ours.Broken != "" && (p.Leads() || theirs.Broken == ""):
			return true, brokenError(from, to, ours.Broken)
		case theirs.Broken != "":
			return true, brokenError(to, from, theirs.Broken)
		case ours.Settled && theirs.Settled:
			return true, nil
		}
	}
}

// brokenError reads the same at both ends.
func brokenError(from, to gpuID, how string) error {
	return fmt.Errorf("the driver offers P2P from GPU %s to GPU %s, but %s; %s", from.BusID, to.BusID, how, probe.Remedy)
}

// round runs our probe if we have claimed it, and serves the peer's if it has. The
// verdict is of our direction, and is a probe.BrokenError or nil.
func (e *examiner) round(ctx context.Context, claimed bool) (verdict, err error) {
	wanted, err := e.pair.Swap(ctx, claimed)
	if err != nil || !claimed && !wanted {
		return nil, err
	}
	target, err := probe.NewTarget(e.spec.Device, e.spec.Stream)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, target.Close()) }()
	note, file, err := e.conn.Swap(ctx, transport.Note{target.Seed}, target.File)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if claimed {
		start := time.Now()
		if verdict, err = split(e.prober().Run(ctx, file, note[0])); err != nil {
			return nil, err
		}
		e.log().Info("probed P2P", "took", time.Since(start).Round(time.Millisecond))
	}
	overwritten, err := e.pair.Swap(ctx, claimed && verdict == nil)
	var found probe.BrokenError
	if err == nil && overwritten {
		var wrong error
		wrong, err = split(target.Check())
		errors.As(wrong, &found)
	}
	if err == nil {
		found, err = e.pair.Swap(ctx, found)
	}
	if err == nil && found != "" {
		verdict = found
	}
	return verdict, err
}

// split tells a broken path from a probe that could not say.
func split(outcome error) (broken, err error) {
	if broken, ok := errors.AsType[probe.BrokenError](outcome); ok {
		return broken, nil
	}
	return nil, outcome
}

func (e *examiner) prober() probe.Prober {
	return probe.Prober{
		Device: e.spec.Device, Stream: e.spec.Stream, Kernel: e.spec.Transfer, Inline: e.inlineProbe,
		NoChild: func(why error) { e.log().Info("probing P2P in this process, for want of a child", "cause", why) },
	}
}

func (e *examiner) log() *slog.Logger {
	return cmp.Or(e.logger, slog.New(slog.DiscardHandler)).With("from", e.way.from.BusID, "to", e.way.to.BusID)
}
