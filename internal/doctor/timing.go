package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
)

const (
	leastBytes, mostBytes = 1 << 20, 64 << 20
	// A message grows until it takes longEnough, and the best of a few then counts.
	longEnough = 20 * time.Millisecond
	tries      = 4
	// linkBudget ends the tries early on a slow link.
	linkBudget = 500 * time.Millisecond
	roundTrips = 21
)

// checkLinks times the links for host memory and, if every rank has a GPU, for device memory.
func (v *visit) checkLinks(ctx context.Context) error {
	memory, err := comm.Alloc[byte](v.comm, mostBytes)
	if err != nil {
		return err
	}
	defer comm.Free(memory) //nolint:errcheck // the process is about to end
	if err := v.timeAll(ctx, comm.Slice(memory), nil); err != nil {
		return err
	}
	// A driver that has failed its host's check is left alone.
	failed := slices.ContainsFunc(v.exam.report.Findings, func(f Finding) bool { return f.Check == "cuda" && f.Level == Fault })
	equipped, err := v.share(ctx, !failed && v.hasGPU())
	if err != nil || !slices.Contains(equipped, true) {
		return err
	}
	if lacking := slices.Index(equipped, false); lacking >= 0 {
		v.exam.check("links").say(Note, fmt.Sprintf("device memory is not timed: rank %d has no GPU", lacking), "")
		return nil
	}
	return v.timeGPUs(ctx)
}

func (v *visit) timeGPUs(ctx context.Context) error {
	buffer, err := comm.AllocDevice(v.comm, mostBytes, comm.TypeUint8)
	if err != nil {
		return err
	}
	info, err := cuda.PointerInfo(cuda.Ptr(buffer.Pointer()))
	if err != nil {
		return err
	}
	device, err := cuda.Open(info.Ordinal)
	if err != nil {
		return err
	}
	busIDs, err := v.share(ctx, device.BusID)
	if err != nil {
		return err
	}
	starting, cancel := v.step(ctx)
	defer cancel()
	// The first call on device memory must be a collective.
	if err := v.comm.Broadcast(starting, buffer.Range(0, 1), 0); err != nil {
		return err
	}
	// After a failure, freeing could wait for a kernel. The process's end frees it.
	if err := v.timeAll(ctx, buffer, busIDs); err != nil {
		return err
	}
	return comm.FreeDevice(buffer)
}

// timeAll adds the links for one kind of memory to the report, and judges them.
func (v *visit) timeAll(ctx context.Context, buffer comm.Buffer, busIDs []string) error {
	var ours []Link
	for _, round := range schedule(namesOf(v.cards, func(c card) string { return c.Host })) {
		link, err := v.timeRound(ctx, round, buffer)
		if err != nil {
			return err
		}
		if link != nil {
			link.Path = v.pathTo(link.To, busIDs)
			ours = append(ours, *link)
		}
	}
	counters := v.comm.Counters().Links
	slices.SortFunc(counters, func(a, b comm.LinkCounter) int { return cmp.Compare(a.Read+a.Written, b.Read+b.Written) })
	for i := range ours {
		for _, c := range counters { // the busiest is last
			if c.Peer == ours[i].To && c.Device == buffer.OnDevice() {
				ours[i].Transport = c.Transport
			}
		}
	}
	all, err := v.share(ctx, ours)
	if err == nil {
		v.exam.judge(slices.Concat(all...))
	}
	return err
}

func (v *visit) pathTo(peer int, busIDs []string) string {
	self := v.comm.Rank()
	switch {
	case v.cards[peer].Host != v.cards[self].Host:
		return betweenHosts
	case busIDs == nil:
		return withinHost
	case busIDs[peer] == busIDs[self]:
		return withinGPU
	}
	if path, known := v.exam.pathBetween(busIDs[self], busIDs[peer]); known {
		return fmt.Sprintf("over %v of %.3g GB/s", path.Type, path.GBps)
	}
	return withinHost
}

// timeRound returns the link from this rank, if it is in the round.
func (v *visit) timeRound(ctx context.Context, round []pair, buffer comm.Buffer) (*Link, error) {
	ctx, cancel := v.step(ctx)
	defer cancel()
	self := v.comm.Rank()
	at := slices.IndexFunc(round, func(p pair) bool { return p[0] == self || p[1] == self })
	if at < 0 {
		return nil, v.comm.Barrier(ctx)
	}
	peer := round[at][0] + round[at][1] - self
	link := &Link{From: self, To: peer, FromHost: v.cards[self].Name, ToHost: v.cards[peer].Name, Memory: "host"}
	if buffer.OnDevice() {
		link.Memory = "device"
	}
	s := stopwatch{v.comm, peer, buffer}
	for _, sender := range round[at] {
		var err error
		if sender == self {
			err = s.measure(ctx, link)
		} else {
			err = s.answer(ctx)
		}
		if err != nil {
			return nil, fmt.Errorf("timing %s memory between ranks %d and %d: %w", link.Memory, self, peer, err)
		}
	}
	return link, v.comm.Barrier(ctx)
}

// stopwatch times one direction. The sender says how long the next messages are and how
// many, and the receiver answers each with one byte.
type stopwatch struct {
	comm   *comm.Comm
	peer   int
	buffer comm.Buffer
}

func (s stopwatch) measure(ctx context.Context, link *Link) error {
	trips, err := s.exchange(ctx, 1, roundTrips)
	if err != nil {
		return err
	}
	slices.Sort(trips)
	link.Micros = trips[len(trips)/2].Seconds() * 1e6 / 2
	start := time.Now()
	for bytes, tried := leastBytes, 0; tried < 2 || tried < tries && time.Since(start) < linkBudget; {
		took, err := s.exchange(ctx, bytes, 1)
		if err != nil {
			return err
		}
		link.GBps = max(link.GBps, float64(bytes)/float64(took[0]))
		// By the best rate, so that one delay does not leave the message short.
		if float64(bytes)/link.GBps < float64(longEnough) && bytes < mostBytes {
			bytes *= 4
		} else {
			tried++
		}
	}
	_, err = s.exchange(ctx, 0, 0)
	return err
}

func (s stopwatch) exchange(ctx context.Context, bytes, count int) (took []time.Duration, err error) {
	err = s.comm.Send(ctx, comm.Slice([]int{bytes, count}), s.peer)
	for len(took) < count && err == nil {
		start := time.Now()
		if err = s.comm.Send(ctx, s.buffer.Range(0, bytes), s.peer); err == nil {
			err = s.comm.Recv(ctx, s.buffer.Range(0, 1), s.peer)
		}
		took = append(took, time.Since(start))
	}
	return took, err
}

func (s stopwatch) answer(ctx context.Context) error {
	for order := make([]int, 2); ; {
		if err := s.comm.Recv(ctx, comm.Slice(order), s.peer); err != nil || order[1] == 0 {
			return err
		}
		if order[0] < 0 || order[0] > mostBytes {
			return errors.New("the peer does not run goccl doctor")
		}
		for range order[1] {
			if err := s.comm.Recv(ctx, s.buffer.Range(0, order[0]), s.peer); err != nil {
				return err
			}
			if err := s.comm.Send(ctx, s.buffer.Range(0, 1), s.peer); err != nil {
				return err
			}
		}
	}
}
