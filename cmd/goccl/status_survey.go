package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
	"github.com/goccl/goccl/internal/status"
)

const (
	// Ranks are asked twice, so far apart, to tell one that is behind from one that was asked earlier.
	sampleGap = 250 * time.Millisecond
	// headStart is how long a rank has to give the roster before the next is asked too.
	headStart  = 50 * time.Millisecond
	mostAtOnce = 256
)

// sample is what a rank has answered, or why it has not.
type sample struct {
	place *pb.Place
	size  int
	status.Report
	err error
}

func surveyAll(ctx context.Context, leads []*lead) ([]*jobStatus, error) {
	jobs, errs := make([][]*jobStatus, len(leads)), make([]error, len(leads))
	var group sync.WaitGroup
	for i, l := range leads {
		group.Go(func() { jobs[i], errs[i] = l.survey(ctx) })
	}
	group.Wait()
	if all := slices.Concat(jobs...); len(all) > 0 {
		return all, nil
	}
	return nil, errs[0]
}

// survey describes each job that has a rank among the lead's places.
func (l *lead) survey(ctx context.Context) (jobs []*jobStatus, _ error) {
	for places := l.places; len(places) > 0; {
		roster, samples := l.findRoster(ctx, places)
		if roster == nil {
			job, err := l.withoutRoster(samples)
			if err != nil {
				return jobs, err
			}
			return append(jobs, job), nil
		}
		start := time.Now()
		earlier := make([]sample, len(roster.GetPlaces()))
		done := map[string]bool{"": true}
		for i, place := range roster.GetPlaces() {
			earlier[i].place, done[place.GetName()] = place, true
		}
		l.askAll(ctx, earlier)
		time.Sleep(sampleGap - time.Since(start))
		later := slices.Clone(earlier)
		l.askAll(ctx, later)
		jobs = append(jobs, l.judge(int(roster.GetSize()), roster.GetLeft(), earlier, later))

		rest := slices.DeleteFunc(slices.Clone(places), func(p *pb.Place) bool { return done[p.GetName()] })
		if len(rest) == len(places) {
			break
		}
		places = rest
	}
	return jobs, nil
}

// findRoster returns the first answer that has all ranks' places, or else what each rank said.
func (l *lead) findRoster(ctx context.Context, places []*pb.Place) (*pb.StatusReply, []sample) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var roster atomic.Pointer[pb.StatusReply]
	var group errgroup.Group
	group.SetLimit(mostAtOnce)
	samples := make([]sample, len(places))
	for i := 0; i < len(places) && ctx.Err() == nil; i++ {
		turn, endTurn := context.WithTimeout(ctx, headStart/time.Duration(1+i/8))
		group.Go(func() error {
			defer endTurn()
			samples[i].place = places[i]
			if reply := l.ask(ctx, &samples[i], true); len(reply.GetPlaces()) > 0 {
				roster.CompareAndSwap(nil, reply)
				cancel()
			}
			return nil
		})
		<-turn.Done()
	}
	_ = group.Wait() // the samples have the errors
	return roster.Load(), samples
}

// askAll passes over the ranks that have failed to answer before.
func (l *lead) askAll(ctx context.Context, samples []sample) {
	var group errgroup.Group
	group.SetLimit(mostAtOnce)
	for i := range samples {
		if samples[i].err == nil {
			group.Go(func() error {
				l.ask(ctx, &samples[i], false)
				return nil
			})
		}
	}
	_ = group.Wait() // the samples have the errors
}

func (l *lead) ask(ctx context.Context, s *sample, places bool) *pb.StatusReply {
	reply, err := l.inspector.Ask(ctx, s.place, &pb.StatusQuery{Places: places})
	if s.Report, s.err = (status.Report{}), err; err != nil {
		return nil
	}
	s.place, s.size = &pb.Place{Rank: reply.GetRank(), Name: s.place.GetName(), Addresses: s.place.GetAddresses()}, int(reply.GetSize())
	if err := json.Unmarshal(reply.GetReport(), &s.Report); err != nil {
		s.Report, s.err = status.Report{}, fmt.Errorf("its answer is malformed: %w", err)
	}
	clean(&s.Report)
	return reply
}

// withoutRoster describes a job that is being joined, or of which no rank answers.
func (l *lead) withoutRoster(samples []sample) (*jobStatus, error) {
	size, first := 0, samples[0]
	samples = slices.DeleteFunc(samples, func(s sample) bool { return s.place.GetRank() < 0 })
	for _, s := range samples {
		size = max(size, s.size, l.sizes[s.place.GetName()])
	}
	at := strings.Join(first.place.GetAddresses(), ", ")
	switch {
	case size > 0:
		slices.SortStableFunc(samples, func(a, b sample) int { return cmp.Compare(a.place.GetRank(), b.place.GetRank()) })
		samples = slices.CompactFunc(samples, func(a, b sample) bool { return a.place.GetName() == b.place.GetName() })
		return l.judge(size, nil, samples, samples), nil
	case at == "":
		return nil, fmt.Errorf("none of the job's ranks on this host answers: %w", first.err)
	case errors.Is(first.err, keys.ErrWrongSecret):
		return nil, fmt.Errorf("the job at %s has another secret: give its --id-file, or its GOCCL_TOKEN and --job-id", at)
	}
	return nil, fmt.Errorf("no rank answers at %s (%w): give any rank's address as NCCL_DEBUG=INFO logs it, which is not MASTER_PORT, "+
		"or run goccl status on one of the job's hosts", at, first.err)
}

// clean keeps a rank's text from forging a line or driving the terminal.
func clean(r *status.Report) {
	texts := []*string{&r.Host, &r.Program, &r.Absent}
	for i := range r.Communicators {
		m := &r.Communicators[i]
		texts = append(texts, &m.Communicator, &m.Origin, &m.Error)
		for j := range m.Last {
			texts = append(texts, &m.Last[j].Call)
		}
	}
	for _, text := range texts {
		*text = control.Printable(*text)
	}
}
