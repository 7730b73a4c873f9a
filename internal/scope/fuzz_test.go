package scope

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/control"
)

const fuzzSize = 3

var unheeded = Events{Answer: func([]byte) []byte { return nil }, Failed: func(control.Cause) {}, Left: func(int, uint64) {}}

// firstOfAJob returns rank 0's scope.
func firstOfAJob(f *testing.F) *Scope {
	roots, secret := make([]*Scope, fuzzSize), []byte(rand.Text())
	var joining errgroup.Group
	for rank := range roots {
		joining.Go(func() (err error) {
			if roots[rank], err = Join(f.Context(), control.Config{Rank: rank, Size: fuzzSize, Secret: secret}, unheeded); err == nil {
				f.Cleanup(func() { _ = roots[rank].Close(0) })
			}
			return err
		})
	}
	if err := joining.Wait(); err != nil {
		f.Fatal(err)
	}
	return roots[0]
}

// A scope hears a notice or a ballot, and then tries to shrink.
func FuzzMessage(f *testing.F) {
	f.Add(byte(kindNotice), []byte(`{"From":1,"Failure":{"Reason":1,"Rank":7,"Text":"a\nb"},"Final":true,"Left":true}`))
	f.Add(byte(kindNotice), []byte(`{"From":-1,"Left":true}`))
	f.Add(byte(kindBallot), []byte(`{"From":1,"Version":1,"Stage":4,"View":{"2":1},"Card":"AA=="}`))
	f.Add(byte(kindBallot), []byte(`{"From":2,"Version":1,"Stage":2,"View":{"9":1},"Awaits":-5,"Uncertain":[3]}`))
	root := firstOfAJob(f)
	ended, end := context.WithCancel(f.Context())
	end()
	f.Fuzz(func(t *testing.T, kind byte, body []byte) {
		s, events := root.Reserve(), unheeded
		defer s.Close(0)
		events.Failed = func(c control.Cause) {
			if c.Rank < Outsider || c.Rank >= fuzzSize || strings.ContainsAny(c.Text, "\n\r\x1b") {
				t.Errorf("the cause %#v has been let in", c)
			}
		}
		s.Open([]Address{s.Address(), {Rank: 1, Number: 1}, {Rank: 2, Number: 1}}, events)
		s.hub.answer(append(binary.LittleEndian.AppendUint64([]byte{kind}, s.Address().Number), body...))
		o, err := s.Shrink(ended, Motion{Merge: func(a, _ []byte) []byte { return a }})
		if err == nil {
			if err = o.Scope.Close(0); len(o.Survivors) == 0 || o.Survivors[0] != 0 {
				t.Fatal(errors.Join(errors.New("the rank goes on without itself"), err))
			}
		}
	})
}

func FuzzGatheredBlocks(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00a\x00\x00\x00\x00"), 2)
	f.Add([]byte("\xff\xff\xff\xff"), 1)
	f.Fuzz(func(t *testing.T, joined []byte, count int) {
		blocks, err := cut(joined, count)
		total := 0
		for _, block := range blocks {
			total += 4 + cap(block)
		}
		if err == nil && (len(blocks) != count || total != len(joined)) {
			t.Fatalf("%d bytes have made %d blocks of %d", len(joined), len(blocks), total)
		}
	})
}
