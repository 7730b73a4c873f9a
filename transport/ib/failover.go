package ib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/goccl/goccl/transport"
)

// keep moves the channel whenever either end finds a fault. It has a goroutine of its
// own because the link's owner may be idle when the peer needs the move.
func (c *channel) keep() {
	var failure error
	for rs := c.rails; rs != nil && c.life.Err() == nil; {
		select {
		case <-rs.failed:
		case <-c.standby.knocked:
			if len(c.standby.letters) == 0 { // it was read in the last move
				continue
			}
		case <-c.life.Done():
			continue
		}
		if rs, failure = c.move(); failure != nil {
			c.end(failure)
		}
	}
	c.end(c.standby.carry())
	c.standby.conn.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retire()
	// A peer that has failed with us may hang up first, which says less.
	if cause := context.Cause(c.life); failure == nil || errors.Is(cause, errLeft) {
		failure = cause
	}
	c.err = cmp.Or(c.err, failure)
}

// retire needs the lock.
func (c *channel) retire() {
	if c.rails != nil {
		c.closeErr = errors.Join(c.closeErr, c.rails.retire(c))
	}
	c.rails = nil
	c.moves++
	c.bell.Ring()
}

// account is where one end stands once its rails are gone.
type account struct {
	Received uint64
	Blamed   *pairing
	Fault    string
}

// move finds other rails, or returns nil for the socket. Each end destroys its queue
// pairs before it says what it has received, so no old write can land afterwards,
// and the peer sends exactly the rest.
func (c *channel) move() (*rails, error) {
	c.mu.Lock()
	old, oldWay := c.rails, c.rails.String()
	c.retire()
	ours := account{Received: c.received}
	c.mu.Unlock()
	if old.blamed != nil {
		ours.Blamed, ours.Fault = &old.blamed.pairing, fmt.Sprintf("rank %d: %v", c.pair.Rank, old.fault)
	}
	theirs, err := c.pair.Swap(c.life, ours)
	if err != nil {
		return nil, err
	}
	c.blame(ours, theirs)
	cause := cmp.Or(ours.Fault, theirs.Fault)
	found, failures := c.awaitRails(old.patience)

	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.bell.Ring()
	way := "tcp, which is slower"
	if len(found) > 0 {
		c.rails = newRails(found, len(c.notesIn), c.config.RDMA)
		way = c.rails.String()
	} else if !c.ours.TCP || !c.theirs.TCP {
		return nil, fmt.Errorf("the RDMA link died (%s), the settings forbid tcp, and no NIC works (%s)", cause, strings.Join(failures, "; "))
	}
	if c.strict() && way != oldWay {
		return nil, fmt.Errorf("the RDMA link died (%s), and %w to %s", cause, transport.ErrStrict, way)
	}
	if err := cmp.Or(context.Cause(c.life), c.rewind(theirs.Received)); err != nil {
		return nil, err
	}
	if c.pair.Leads() {
		c.warn(fmt.Sprintf("the RDMA link between ranks %d and %d died; they carry on over %s", c.pair.Rank, c.pair.Peer, way), slog.String("cause", cause))
	}
	c.ship()
	return c.rails, nil
}

// blame counts a second strike only if nothing has got through since the first. A link
// may thus flap any number of times, but one that passes only probes is given up.
func (c *channel) blame(ours, theirs account) {
	carried := ours.Received + theirs.Received
	if ours.Blamed != nil && theirs.Blamed != nil && *ours.Blamed == *theirs.Blamed {
		theirs.Blamed = nil
	}
	for _, p := range []*pairing{ours.Blamed, theirs.Blamed} {
		if p != nil && carried == c.carried {
			c.strikes[*p]++
		} else if p != nil {
			c.strikes[*p] = 1
		}
	}
	c.carried = carried
}

// awaitRails is findRails. If tcp is forbidden, it gives a port as long to come back as
// the NIC's own retries would have.
func (c *channel) awaitRails(patience time.Duration) (found []*rail, failures []string) {
	for start := time.Now(); ; {
		if found, failures = c.findRails(c.life); len(found) > 0 || c.ours.TCP && c.theirs.TCP {
			return found, failures
		}
		ours := patience == 0 || time.Since(start) < patience
		if theirs, err := c.pair.Swap(c.life, ours); err != nil || !ours || !theirs {
			return nil, failures
		}
		select {
		case <-time.After(2 * watchEvery):
		case <-c.life.Done():
		}
	}
}

// rewind has the notes after the peer's last shipped again, to its inbox.
func (c *channel) rewind(received uint64) error {
	if received > c.shipped || c.sent-received > uint64(len(c.notesOut)) {
		return fmt.Errorf("the peer has received %d notes of %d", received, c.shipped)
	}
	for number := received + 1; number <= c.sent; number++ {
		n, d := &c.notesOut[c.slot(number)], &c.detours[c.slot(number)]
		if (d.source != nil || d.buffer != nil) && number <= c.returned {
			return errors.New("the peer's NIC lost a message that it had acknowledged")
		}
		copy(c.out[n.at:], d.source)
		n.aimed, *d = false, detour{onGPU: d.onGPU, buffer: d.buffer}
	}
	c.shipped, c.settled = received, received
	return nil
}
