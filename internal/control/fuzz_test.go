package control

import (
	"bytes"
	"compress/flate"
	"errors"
	"net"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
)

const fuzzSize = 3

// offline returns a plane that has no sockets, and dials nobody.
func offline(t *testing.T, rank int) *Plane {
	cfg, err := Config{Rank: rank, Size: fuzzSize, Secret: []byte("secret")}.checked()
	must(t, err)
	return newPlane(cfg, new(keys.Keys))
}

func seed(f *testing.F, messages ...proto.Message) {
	for _, m := range messages {
		data, err := proto.Marshal(m)
		must(f, err)
		f.Add(data)
	}
}

func wantSound(t *testing.T, c Cause) {
	if c.Rank < 0 || c.Rank >= fuzzSize || c.Reason < Lost || c.Reason > Broken || len(c.Text) > 2*maxText || bytes.ContainsAny([]byte(c.Text), "\n\r\x1b\x00") {
		t.Fatalf("the cause %#v has been let in", c)
	}
}

var (
	hostileFailure = &pb.Failure{Reason: 99, Rank: -7, Text: "a\nlevel=ERROR \x1b[2J"}
	soundMember    = &pb.Member{Name: "A", Port: 1, Addrs: [][]byte{{192, 0, 2, 1}}}
)

func FuzzFrame(f *testing.F) {
	parcel := func(e *pb.Envelope) *pb.Frame {
		return &pb.Frame{Parcels: []*pb.Parcel{{Number: 1, Content: &pb.Parcel_Envelope{Envelope: e}}, {Number: 1}}}
	}
	seed(f, &pb.Frame{Failure: hostileFailure, Final: true, Goodbye: true},
		&pb.Frame{Departures: []*pb.Departure{{Rank: 2, Lost: true, Text: "\n"}, {Rank: 1, Calls: 3}, {Rank: 3}, {Rank: 0, Lost: true}}},
		parcel(&pb.Envelope{From: 1, Sequence: 1, Topic: []byte("t")}), parcel(&pb.Envelope{From: 1, To: 2}), parcel(&pb.Envelope{From: -1}))
	f.Fuzz(func(t *testing.T, data []byte) {
		frame := new(pb.Frame)
		if proto.Unmarshal(data, frame) != nil {
			return
		}
		p := offline(t, 0)
		p.cfg.Failed, p.cfg.Lost = func(c Cause) { wantSound(t, c) }, func(c Cause) { wantSound(t, c) }
		p.mu.Lock()
		links := []*link{p.addLinkLocked(1), p.addLinkLocked(2)}
		p.hearLocked(links[0], frame)
		p.hearLocked(links[1], frame)
		p.mu.Unlock()
		p.workers.Wait()
		for _, callback := range p.notices {
			callback()
		}
		if v := p.Verdict(); v.Reason != 0 {
			wantSound(t, v.Cause)
		}
		for _, l := range links {
			_, err := proto.Marshal(p.nextFrame(l))
			must(t, err)
		}
	})
}

type closedListener struct{ net.Listener }

func (closedListener) Close() error { return nil }

// Whatever rank 0 admits, it must be able to hand on as a roster that passes.
func FuzzArrival(f *testing.F) {
	seed(f, &pb.Arrival{Version: wireVersion, Rank: 2, Size: fuzzSize, Member: soundMember, Reached: []byte{192, 0, 2, 1}},
		&pb.Arrival{Version: wireVersion, Rank: 2, Size: fuzzSize, Member: &pb.Member{Name: "../\n", Addrs: [][]byte{{1}}}},
		&pb.Arrival{Rank: 2}, &pb.Arrival{Rank: -1, Size: 1 << 40})
	f.Fuzz(func(t *testing.T, data []byte) {
		arrival := new(pb.Arrival)
		if proto.Unmarshal(data, arrival) != nil {
			return
		}
		in := &introducer{
			cfg: &offline(t, 0).cfg, listener: closedListener{}, decided: make(chan struct{}), guests: make([]*guest, fuzzSize), arrived: 2,
		}
		for rank := range in.arrived {
			in.guests[rank] = &guest{arrival: &pb.Arrival{Member: proto.CloneOf(soundMember)}}
		}
		_, err := in.admit(&guest{arrival: arrival})
		must(t, err)
		if in.roster != nil {
			_, err = decodeRoster(in.outcome.GetRoster())
			must(t, err)
		} else if in.outcome != nil {
			wantSound(t, in.failure)
		}
	})
}

func FuzzReply(f *testing.F) {
	seed(f, &pb.Reply{Kind: &pb.Reply_Failure{Failure: hostileFailure}}, &pb.Reply{Kind: &pb.Reply_Refusal{Refusal: "\r"}},
		&pb.Roster{Members: []*pb.Member{soundMember, soundMember, soundMember}}, &pb.Roster{OneHost: true, Members: []*pb.Member{{}}})
	w, err := flate.NewWriter(nil, flate.NoCompression)
	must(f, err)
	f.Fuzz(func(t *testing.T, data []byte) {
		var packed bytes.Buffer // the fuzzer would rarely find its way through deflate
		w.Reset(&packed)
		_, err := w.Write(data)
		must(t, err, w.Close())
		plain := new(pb.Reply)
		_ = proto.Unmarshal(data, plain) // a part of one serves too
		for _, reply := range []*pb.Reply{plain, {Kind: &pb.Reply_Roster{Roster: packed.Bytes()}}} {
			p := offline(t, 1)
			if p.roster, err = (&visitor{cfg: &p.cfg}).outcome(reply); err == nil {
				for rank := range fuzzSize {
					if len(p.endpointsOf(rank)) == 0 {
						t.Fatalf("rank %d has no address", rank)
					}
				}
			} else if cause, ok := errors.AsType[Cause](err); ok {
				wantSound(t, cause)
			}
		}
	})
}

func FuzzGatherBlocks(f *testing.F) {
	seed(f, &pb.Blocks{Joined: []byte("abc"), Lengths: []uint32{1, 2}}, &pb.Blocks{Lengths: []uint32{1 << 31, 0}}, &pb.Blocks{Failure: hostileFailure})
	f.Fuzz(func(t *testing.T, data []byte) {
		p := offline(t, 0)
		p.fileLocked(&pb.Envelope{From: 1, Sequence: 1, Gather: 1, Body: data})
		g := gathering{p: p, number: 1}
		blocks, err := g.receive(t.Context(), 1, 2)
		if cause, ok := errors.AsType[Cause](err); ok {
			wantSound(t, cause)
		} else if g.spoilt == nil && len(blocks) != 2 {
			t.Fatalf("got %d blocks and %v", len(blocks), err)
		}
	})
}
