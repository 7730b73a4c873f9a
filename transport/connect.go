package transport

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/printable"
)

// ErrNotApplicable is wrapped by a transport that the pair's hints rule out.
// Passing over it is no downgrade.
var ErrNotApplicable = errors.New("not applicable")

// ErrStrict is wrapped by the error that takes the place of a warning of a slower way.
var ErrStrict = errors.New("GOCCL_STRICT=1 forbids a downgrade")

// NotApplicable returns an error that wraps ErrNotApplicable and reads as why.
func NotApplicable(why string) error { return notApplicable(why) }

type notApplicable string

func (e notApplicable) Error() string { return string(e) }
func (e notApplicable) Unwrap() error { return ErrNotApplicable }

const (
	// attemptLimit starts once both ends are present. It outlasts a pause that
	// the job survives.
	attemptLimit = 15 * time.Second
	patternBytes = 256
)

// Chooser connects pairs over the first transport that works.
type Chooser struct {
	Transports []Transport // best first
	Config     *config.Config
	Log        *slog.Logger

	warned sync.Map // by downgrade, since a pair has several links
}

type downgrade struct {
	peer   int
	memory string
	to     config.Transports
}

// stance is what one end's settings and hardware say, before any transport is tried.
type stance struct {
	Bans   map[config.Transports]string
	Strict bool
}

// Host returns a proven link for host memory.
func (c *Chooser) Host(ctx context.Context, p *Pair, slotBytes int) (Link, config.Transports, error) {
	return c.choose(ctx, p, "host", func(ctx context.Context, t Transport, p *Pair) (Link, error) {
		link, err := t.Host(ctx, p, slotBytes)
		if err != nil {
			return nil, err
		}
		if err := proveHost(ctx, p, link, min(patternBytes, slotBytes)); err != nil {
			return nil, errors.Join(err, link.Close())
		}
		return link, nil
	})
}

// Device returns a proven link for device memory.
func (c *Chooser) Device(ctx context.Context, p *Pair, spec *DeviceSpec) (*DeviceLink, config.Transports, error) {
	return c.choose(ctx, p, "device", func(ctx context.Context, t Transport, p *Pair) (*DeviceLink, error) {
		link, err := spec.dial(ctx, t, p)
		// A relay has proven its own way, with a pattern in both directions. What is left
		// is one GPU's own memory or the host's, where a copy crosses to no other device.
		if err == nil && link.Wake == nil && !link.Proven {
			if err := proveDevice(ctx, p, link, spec); err != nil {
				return nil, errors.Join(err, link.Close())
			}
		}
		return link, err
	})
}

type dialer[L io.Closer] func(context.Context, Transport, *Pair) (L, error)

func (c *Chooser) choose[L io.Closer](ctx context.Context, p *Pair, memory string, dial dialer[L]) (L, config.Transports, error) {
	var none L
	// This also waits, for as long as ctx allows, until the peer is present.
	theirs, err := p.Swap(ctx, stance{c.bans(p.Rank), c.Config.Strict})
	if err != nil {
		return none, 0, err
	}
	var reasons, downgrades []string
	for _, t := range c.Transports {
		ban := c.whyNot(t)
		if ban == "" {
			ban = printable.Text(theirs.Bans[t.Kind()])
		}
		if ban != "" {
			reasons = append(reasons, fmt.Sprintf("%v: ruled out by %s", t.Kind(), ban))
			continue
		}
		link, failure, err := attempt(ctx, t, p.within(t.Kind().String()), dial)
		if err != nil {
			return none, 0, err
		}
		if failure == nil {
			c.announce(p, memory, t.Kind(), downgrades)
			return link, t.Kind(), nil
		}
		reasons = append(reasons, fmt.Sprintf("%v: %s", t.Kind(), oneLine(failure)))
		if errors.Is(failure, ErrNotApplicable) {
			continue
		}
		if c.Config.Strict || theirs.Strict {
			return none, 0, fmt.Errorf("%v cannot carry %s memory between ranks %d and %d, and %w: %s",
				t.Kind(), memory, p.Rank, p.Peer, ErrStrict, oneLine(failure))
		}
		downgrades = append(downgrades, reasons[len(reasons)-1])
	}
	return none, 0, fmt.Errorf("no transport can carry %s memory between ranks %d and %d (%s)",
		memory, p.Rank, p.Peer, strings.Join(reasons, "; "))
}

// oneLine also disarms what a peer has put in the error.
func oneLine(err error) string { return printable.Text(strings.ReplaceAll(err.Error(), "\n", ", ")) }

func (c *Chooser) whyNot(t Transport) string {
	why := c.Config.WhyNot(t.Kind())
	if optional, ok := t.(Optional); ok && why == "" {
		return optional.Absent()
	}
	return why
}

// bans returns what rules transports out at this end.
func (c *Chooser) bans(rank int) map[config.Transports]string {
	bans := map[config.Transports]string{}
	for _, t := range c.Transports {
		if why := c.whyNot(t); why != "" {
			bans[t.Kind()] = fmt.Sprintf("%s on rank %d", why, rank)
		}
	}
	return bans
}

func (c *Chooser) announce(p *Pair, memory string, kind config.Transports, downgrades []string) {
	via := map[config.Transports]string{config.P2P: "P2P/direct", config.SHM: "SHM/direct", config.IB: "NET/IB", config.TCP: "NET/Socket"}[kind]
	if kind == config.P2P && !p.SameProcess {
		via = "P2P/IPC"
	}
	c.Log.Info(fmt.Sprintf("%d -> %d via %s", p.Rank, p.Peer, via), "memory", memory)
	if len(downgrades) == 0 || !p.Leads() {
		return
	}
	if _, again := c.warned.LoadOrStore(downgrade{p.Peer, memory, kind}, true); !again {
		c.Log.Warn(fmt.Sprintf("ranks %d and %d fall back to %v, which is slower", p.Rank, p.Peer, kind),
			"memory", memory, "cause", strings.Join(downgrades, "; "))
	}
}

// attempt tries one transport. Both ends reach the same verdict: a link, or a
// failure after which the next transport may be tried. An error ends the search.
func attempt[L io.Closer](ctx context.Context, t Transport, p *Pair, dial dialer[L]) (link L, failure, err error) {
	dialCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(attemptLimit, func() { cancel(fmt.Errorf("no answer within %v", attemptLimit)) })
	defer timer.Stop()

	verdicts := p.within("verdict")
	var theirs string
	heard := make(chan error, 1)
	go func() {
		var err error
		if theirs, err = verdicts.hear[string](ctx); err != nil {
			cancel(err)
		} else if theirs != "" {
			cancel(fmt.Errorf("rank %d: %s", p.Peer, theirs))
		}
		heard <- err
	}()

	link, failure = dial(dialCtx, t, p)
	ours := ""
	if failure != nil {
		if cause := context.Cause(dialCtx); cause != nil && errors.Is(failure, context.Canceled) {
			failure = cause
		}
		ours = oneLine(failure)
	}
	err = errors.Join(verdicts.tell(ctx, ours), <-heard)
	switch {
	case failure == nil && (err != nil || theirs != ""):
		failure = errors.Join(fmt.Errorf("rank %d: %s", p.Peer, theirs), link.Close())
	case failure != nil && !strings.Contains(ours, theirs) && !strings.Contains(theirs, ours):
		// Ours may be only a symptom of theirs, such as a closed socket.
		failure = fmt.Errorf("%w, and rank %d: %s", failure, p.Peer, theirs)
	}
	return link, failure, err
}

func swapPattern(ctx context.Context, p *Pair, n int, put func([]byte) error, get func() ([]byte, error)) error {
	pattern := make([]byte, n)
	rand.Read(pattern)
	if err := put(pattern); err != nil {
		return err
	}
	want, err := p.Swap(ctx, pattern)
	if err != nil {
		return err
	}
	got, err := get()
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("a test pattern from rank %d did not arrive intact", p.Peer)
	}
	return err
}

func proveHost(ctx context.Context, p *Pair, link Link, n int) error {
	put := func(pattern []byte) error {
		room, err := link.Reserve(n)
		if err != nil {
			return err
		}
		copy(room, pattern)
		return link.Commit(0)
	}
	get := func() ([]byte, error) {
		for ctx.Err() == nil {
			if msg, err := link.Peek(0, n); err != nil {
				return nil, err
			} else if msg != nil {
				defer link.Release()
				return bytes.Clone(msg), nil
			}
			link.Sleep(Message, 10*time.Millisecond)
		}
		return nil, context.Cause(ctx)
	}
	return swapPattern(ctx, p, n, put, get)
}

func proveDevice(ctx context.Context, p *Pair, link *DeviceLink, spec *DeviceSpec) error {
	offset, room := spec.Geometry.Slot(0, 0, false)
	got := make([]byte, min(patternBytes, room))
	put := func(pattern []byte) error { return spec.Device.Write(link.Out+cuda.Ptr(offset), pattern, spec.Stream) }
	get := func() ([]byte, error) { return got, spec.Device.Read(got, link.In+cuda.Ptr(offset), spec.Stream) }
	return swapPattern(ctx, p, len(got), put, get)
}
