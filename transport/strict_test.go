package transport_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/shm"
	"github.com/goccl/goccl/transport/tcp"
)

func refusedAtBothEnds(t *testing.T, c *couple, errs [2]error, cause string) {
	t.Helper()
	for rank, err := range errs {
		if !errors.Is(err, transport.ErrStrict) || !strings.Contains(err.Error(), cause) {
			t.Errorf("rank %d: got %v, want a refusal with %q", rank, err, cause)
		}
	}
	if warnings := c.lines("WARN"); warnings != nil {
		t.Errorf("got %q", warnings)
	}
}

func TestStrictAtOneEndRefusesAFallback(t *testing.T) {
	for rank := range 2 {
		c := newCouple(t, shm.Transport{}, tcp.Transport{})
		c.choosers[0].Transports = []transport.Transport{faults["no sockets"], tcp.Transport{}}
		c.choosers[rank].Config = parse(t, "GOCCL_STRICT", "1")
		refusedAtBothEnds(t, c, c.dialHost(t, slotBytes).errs, "no sockets")
	}
}

func TestStrictAllowsWhatHintsAndSettingsChoose(t *testing.T) {
	c := newCouple(t, allTransports()...)
	c.pairs[0].SameProcess, c.pairs[1].SameProcess = false, false
	c.choosers[0].Config = parse(t, "GOCCL_STRICT", "1", "NCCL_SHM_DISABLE", "1")
	c.dialHost(t, slotBytes).uses(t, config.TCP)
}

func TestRDMAStrictRefusesFewerNICs(t *testing.T) {
	c := newRDMACouple(t, "rxe0,rxe1", "rxe2,rxe3", "GOCCL_STRICT", "1")
	guesttest.Mute(t, 0)
	refusedAtBothEnds(t, c, c.dialHost(t, slotBytes).errs, "rxe0")
}

func TestRDMAStrictRefusesAFailover(t *testing.T) {
	for _, ours := range []string{"rxe0", "rxe0,rxe1"} {
		t.Run(ours, func(t *testing.T) {
			c := newRDMACouple(t, ours, "rxe2", "GOCCL_STRICT", "1")
			a, b := c.hostLinks(t, slotBytes)
			guesttest.Unplug(t, 0)
			var errs [2]error
			for rank, end := range []transport.Link{a, b} {
				eventually(t, "the link fails", func() bool {
					_, errs[rank] = end.Peek(0, 1)
					return errs[rank] != nil
				})
			}
			refusedAtBothEnds(t, c, errs, "the RDMA link died")
		})
	}
}
