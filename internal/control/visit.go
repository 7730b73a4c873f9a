package control

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
)

// unanswered is a failure to get a first reply from rank 0, and so worth a retry.
type unanswered struct{ error }

// visitRendezvous calls on rank 0 until it answers, and returns the roster.
func (p *Plane) visitRendezvous(ctx context.Context, me *pb.Member) (*pb.Roster, error) {
	const longestDelay = 250 * time.Millisecond
	report := progress{cfg: &p.cfg}
	absent := "rank 0"
	logged := time.Now()
	for delay := time.Millisecond; ; delay = min(delay+delay/4, longestDelay) {
		roster, err := p.visit(ctx, me, &report)
		if _, retry := errors.AsType[unanswered](err); !retry {
			return roster, err
		}
		if ctx.Err() == nil {
			absent = fmt.Sprintf("rank 0 (%s): it has not started, cannot be reached, "+
				"or has begun the job with another process as rank %d", printable(err.Error()), p.cfg.Rank)
		}
		if time.Since(logged) >= p.cfg.beat() {
			report.log(ctx, absent)
			logged = time.Now()
		}
		if !sleep(ctx, delay) {
			return nil, joinError(contextCause(ctx, p.cfg.Rank, "gave up waiting for "+absent))
		}
	}
}

// visit makes one attempt.
func (p *Plane) visit(ctx context.Context, me *pb.Member, report *progress) (*pb.Roster, error) {
	at := p.meetingPoint()
	dialling, cancel := context.WithTimeout(ctx, p.cfg.Silence)
	defer cancel()
	c, err := p.dialer.dial(dialling, at, rendezvousName)
	if errors.Is(err, keys.ErrWrongSecret) {
		return nil, fmt.Errorf("cannot join rank 0 at %s: %w", at.address, keys.ErrWrongSecret)
	} else if err != nil {
		return nil, unanswered{err}
	}
	local, remote := route(c.raw)
	me.Addrs = prefer(me.GetAddrs(), map[string]bool{string(local): true})
	v := &visitor{cfg: &p.cfg, report: report, replies: make(chan *pb.Reply), outbox: make(chan *pb.Arrival, 1)}
	v.outbox <- &pb.Arrival{
		Version: wireVersion, Rank: int64(p.cfg.Rank), Size: int64(p.cfg.Size), Member: me, Reached: remote,
	}

	// The stream outlasts ctx, to tell rank 0 of its end and hear who was absent.
	talking, hangUp := context.WithCancel(p.alive)
	var pump sync.WaitGroup
	pump.Go(func() { v.pump(talking, c) })
	defer pump.Wait()
	defer hangUp()
	defer c.close()
	return v.wait(ctx)
}

// visitor is one conversation with the introducer.
type visitor struct {
	cfg     *Config
	report  *progress
	outbox  chan *pb.Arrival
	replies chan *pb.Reply // closed when the stream ends
	absent  string         // empty until rank 0 has admitted this rank
}

// pump moves messages between the channels and the stream.
func (v *visitor) pump(ctx context.Context, c *client) {
	var sender sync.WaitGroup
	defer sender.Wait()
	defer close(v.replies)
	stream, err := pb.NewRendezvousClient(c).Introduce(ctx)
	if err != nil {
		return
	}
	sender.Go(func() {
		for {
			select {
			case a := <-v.outbox:
				_ = stream.Send(a) // Recv reports a broken stream
			case <-ctx.Done():
				return
			}
		}
	})
	for {
		reply, err := stream.Recv()
		if err != nil {
			return
		}
		select {
		case v.replies <- reply:
		case <-ctx.Done():
			return
		}
	}
}

func (v *visitor) wait(ctx context.Context) (*pb.Roster, error) {
	var (
		missed  int
		beat    = time.After(v.cfg.beat())
		ended   = ctx.Done()
		parting <-chan time.Time
		outbox  chan<- *pb.Arrival // nil while there is nothing to say
		next    = &pb.Arrival{}
	)
	for {
		select {
		case reply, ok := <-v.replies:
			if !ok {
				return nil, v.lost("its connection broke")
			}
			if reply.GetAbsent() == "" {
				return v.outcome(reply)
			}
			v.absent, missed = printable(reply.GetAbsent()), 0
		case outbox <- next:
			outbox = nil
		case <-beat:
			if missed++; missed > beatsPerSilence {
				return nil, v.lost(fmt.Sprintf("silent for %v", v.cfg.Silence))
			}
			if v.absent != "" {
				v.report.log(ctx, v.absent)
			}
			beat, outbox = time.After(v.cfg.beat()), v.outbox
		case <-ended:
			next = &pb.Arrival{GiveUp: contextCause(ctx, v.cfg.Rank, "").encode()}
			ended, parting, outbox = nil, time.After(partingTime), v.outbox
		case <-parting:
			return nil, joinError(contextCause(ctx, v.cfg.Rank, "gave up waiting for rank 0, which does not answer"))
		}
	}
}

func (v *visitor) lost(how string) error {
	if v.absent == "" {
		return unanswered{errors.New(how)}
	}
	return Cause{Lost, 0, how + " while joining"}
}

func (v *visitor) outcome(reply *pb.Reply) (*pb.Roster, error) {
	switch kind := reply.GetKind().(type) {
	case *pb.Reply_Failure:
		return nil, joinError(v.cfg.decodeCause(kind.Failure, 0))
	case *pb.Reply_Refusal:
		return nil, Cause{Mismatch, v.cfg.Rank, printable(kind.Refusal)}
	}
	roster, err := decodeRoster(reply.GetRoster())
	if err != nil || len(roster.GetMembers()) != v.cfg.Size {
		return nil, Cause{Broken, 0, "it sent a malformed roster"}
	}
	return roster, nil
}
