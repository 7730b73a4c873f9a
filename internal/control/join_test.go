package control

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
)

func TestJoinHandsOutCards(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://"+freeAddress(t))
	for _, size := range []int{1, 2, 3, 8, 19} {
		for _, address := range []string{"", freeAddress(t)} {
			j := newJob(t, size)
			j.base.Address = address
			j.mustJoin(j.ranks()...)
			for _, p := range j.planes {
				if addrs := p.Addrs(); len(addrs) != 1 || !addrs[0].IsLoopback() {
					t.Fatalf("a one-host job advertises %v", addrs)
				}
				for r := range size {
					if got := p.Cards()[r]; string(got) != fmt.Sprint("card ", r) {
						t.Fatalf("card %d is %q", r, got)
					}
				}
			}
			j.wantTalk(j.ranks()...)
		}
	}
}

func TestJoinAgainAtOnce(t *testing.T) {
	for _, address := range []string{"", freeAddress(t)} {
		j := newJob(t, 4)
		j.base.Address = address
		ctx := testContext(t)
		must(t, each(j.ranks(), func(r int) error {
			for round := range byte(10) {
				cfg := j.base
				cfg.Rank, cfg.Card = r, []byte{round}
				cfg.Failed = func(c Cause) { t.Errorf("round %d, rank %d: %v", round, r, c) }
				p, err := Join(ctx, cfg)
				if err != nil {
					return err
				}
				for _, card := range p.Cards() {
					if card[0] != round {
						t.Errorf("round %d met round %d", round, card[0])
					}
				}
				if round%2 == 0 {
					t.Cleanup(func() { _ = p.Close(0) })
				} else if err := p.Close(0); err != nil {
					return err
				}
			}
			return nil
		})...)
	}
}

func TestTwoJobsOnOneHost(t *testing.T) {
	a, b := newJob(t, 3), newJob(t, 3)
	wait := a.joinLater(testContext(t), a.ranks()...)
	b.mustJoin(b.ranks()...)
	must(t, wait()...)
	a.planes[1].Abort(Cause{Broken, 1, "only here"})
	a.wantFailed(Broken, 1, a.ranks()...)
	b.wantTalk(b.ranks()...)
}

func TestAbsentRanksAreNamedEverywhere(t *testing.T) {
	for _, impatient := range []int{0, 2} {
		t.Run(fmt.Sprint("rank ", impatient), func(t *testing.T) {
			t.Parallel()
			j := newJob(t, 7)
			awaitAbsent := j.watchArrivals()
			ctx, cancel := context.WithCancel(t.Context())
			first, rest := j.joinLater(ctx, impatient), j.joinLater(testContext(t), 1, 2-impatient, 6)
			awaitAbsent("ranks 3-5")
			cancel()
			for _, err := range append(first(), rest()...) {
				wantText(t, err, "ranks 3-5 of 7")
				if !errors.Is(err, context.Canceled) {
					t.Errorf("%v is not the context's error", err)
				}
			}
		})
	}
}

func TestRankZeroAbsent(t *testing.T) {
	j := newJob(t, 2)
	j.base.Address = freeAddress(t)
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	err := j.join(ctx, 1)[0]
	wantText(t, err, "waiting for rank 0", j.base.Address)
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%v is not the context's error", err)
	}
}

func TestIntrudersLeaveTheJobAlone(t *testing.T) {
	t.Parallel()
	j := newJob(t, 3)
	j.base.Address = freeAddress(t)
	awaitAbsent := j.watchArrivals()
	ctx := testContext(t)
	wait := j.joinLater(ctx, 0, 1)
	awaitAbsent("rank 2")

	_, err := Join(ctx, j.config(1))
	wantText(t, err, "rank 1 is already claimed")
	_, err = Join(ctx, j.config(0))
	wantText(t, err, j.base.Address, "is taken", "choose another port")
	cfg := j.config(2)
	cfg.Secret = []byte("another")
	_, err = Join(ctx, cfg)
	wantText(t, err, "different secret", "GOCCL_TOKEN")
	cfg = j.config(2)
	cfg.Rank, cfg.Size = 7, 8
	_, err = Join(ctx, cfg)
	wantText(t, err, "expects 8 ranks", "same size")
	for _, junk := range []string{"", "GET / HTTP/1.1\r\n\r\n", "\x16\x03\x01\x3f\xff"} {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", j.base.Address)
		must(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, junk)
		must(t, err)
	}

	j.mustJoin(2)
	must(t, wait()...)
	j.wantTalk(j.ranks()...)
}

func TestOverlayAdmitsOnlyTheJob(t *testing.T) {
	j := startJob(t, 2)
	ctx, p := testContext(t), j.planes[0]
	name := p.roster.GetMembers()[1].GetName()

	// A caller that does not mind the server's key still cannot pass with another.
	other, err := keys.Derive([]byte("another"))
	must(t, err)
	cfg := other.Client(name)
	cfg.VerifyConnection = nil
	conn, err := (&tls.Dialer{Config: cfg}).DialContext(ctx, "unix", socketName(name))
	must(t, err)
	defer conn.Close()
	_, err = conn.Read(make([]byte, 1))
	wantText(t, err, "bad certificate")

	_, err = p.dialer.dial(ctx, p.endpointsOf(1)[0], p.roster.GetMembers()[0].GetName())
	wantText(t, err, "handshake")

	c, err := p.dialRank(ctx, 1)
	must(t, err)
	defer c.close()
	epoch := p.roster.GetEpoch()
	for _, e := range []*pb.Envelope{
		{Epoch: epoch + 1, To: 1},
		{Epoch: epoch, To: 2},
		{Epoch: epoch, To: -1},
		{Epoch: epoch, From: 9, To: 1},
		{Epoch: epoch, To: 1, Topic: make([]byte, MaxTopic+1)},
	} {
		if _, err := pb.NewOverlayClient(c).Deliver(ctx, e); err == nil {
			t.Errorf("accepted %v", e)
		}
	}
	j.wantTalk(0, 1)

	stream, err := pb.NewOverlayClient(c).Link(ctx)
	must(t, err)
	must(t, stream.Send(&pb.Frame{Epoch: epoch, Departures: []*pb.Departure{{Rank: 1 << 40}}}))
	j.wantFailed(Broken, 0, 0, 1)
}

func TestAbsenceHintsAtWrongSecret(t *testing.T) {
	t.Parallel()
	j := newJob(t, 2)
	j.base.Address = freeAddress(t)
	awaitAbsent := j.watchArrivals()
	ctx, cancel := context.WithCancel(t.Context())
	wait := j.joinLater(ctx, 0)
	_, err := Join(testContext(t), Config{Rank: 1, Size: 2, Secret: []byte("another"), Address: j.base.Address})
	wantText(t, err, "different secret")
	awaitAbsent("rank 1", "different secret")
	cancel()
	wantText(t, wait()[0], "rank 1 of 2", "different secret")
}

func TestDifferingSizeFailsAll(t *testing.T) {
	j := newJob(t, 2)
	wait := j.joinLater(testContext(t), 0)
	cfg := j.config(1)
	cfg.Size = 3
	_, err := Join(testContext(t), cfg)
	for _, err := range append(wait(), err) {
		wantCause(t, err, Mismatch, 1)
		wantText(t, err, "expects 3 ranks but rank 0 expects 2", "same size")
	}
}

func TestDifferingWireVersionFailsAll(t *testing.T) {
	t.Parallel()
	j := newJob(t, 2)
	awaitAbsent := j.watchArrivals()
	ctx := testContext(t)
	wait := j.joinLater(ctx, 0)
	awaitAbsent("rank 1")
	k, err := keys.Derive(j.base.Secret)
	must(t, err)
	c, err := (&dialer{keys: k, silence: patience}).dial(ctx, endpoint{"unix", socketName(k.Label)}, rendezvousName)
	must(t, err)
	defer c.close()
	stream, err := pb.NewRendezvousClient(c).Introduce(ctx)
	must(t, err)
	must(t, stream.Send(&pb.Arrival{Version: wireVersion + 1, Rank: 1, Size: 2}))
	reply, err := stream.Recv()
	must(t, err)
	for _, err := range append(wait(), j.base.decodeCause(reply.GetFailure(), 0)) {
		wantCause(t, err, Mismatch, 1)
		wantText(t, err, "wire version", "same goccl")
	}
}

func TestBadConfig(t *testing.T) {
	secret := []byte("s")
	for want, cfg := range map[string]Config{
		"not 0":           {Secret: secret},
		"rank 2":          {Rank: 2, Size: 2, Secret: secret},
		"rank -1":         {Rank: -1, Size: 2, Secret: secret},
		"secret is empty": {Size: 2},
		"negative":        {Size: 2, Secret: secret, Silence: -1},
		"card":            {Size: 2, Secret: secret, Card: make([]byte, MaxCard+1)},
		`"localhost"`:     {Size: 2, Secret: secret, Address: "localhost"},
		`"localhost:0"`:   {Size: 2, Secret: secret, Address: "localhost:0"},
	} {
		_, err := Join(testContext(t), cfg)
		wantText(t, err, want)
	}
}

func openSockets(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	n := 0
	for _, e := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.HasPrefix(target, "socket:") {
			n++
		}
	}
	return n
}

func TestCloseReleasesSockets(t *testing.T) {
	before := openSockets(t)
	j := startJob(t, 9)
	j.wantTalk(j.ranks()...)
	j.close(j.ranks()...)
	if after := openSockets(t); after > before {
		t.Errorf("%d sockets before, %d after", before, after)
	}
}

// BenchmarkJoin times a whole job in one process, from nothing to a first barrier.
func BenchmarkJoin(b *testing.B) {
	for _, size := range []int{8, 1024} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			var closing time.Duration
			for b.Loop() {
				j := newJob(b, size)
				must(b, each(j.ranks(), func(r int) (err error) {
					if j.planes[r], err = Join(b.Context(), j.config(r)); err == nil {
						_, err = j.planes[r].Gather(b.Context(), "barrier", nil)
					}
					return err
				})...)
				b.StopTimer()
				start := time.Now()
				j.close(j.ranks()...)
				closing += time.Since(start)
				for _, failed := range j.failed {
					if len(failed) > 0 {
						b.Fatal(<-failed)
					}
				}
				b.StartTimer()
			}
			b.ReportMetric(float64(closing)/float64(b.N), "close-ns/op")
		})
	}
}
