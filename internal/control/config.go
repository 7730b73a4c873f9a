package control

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"time"

	"github.com/goccl/goccl/internal/config"
)

// Limits on what the control plane carries. Payload belongs on data links.
const (
	MaxSize    = 1 << 20  // ranks in a job
	MaxCard    = 1 << 20  // bytes in Config.Card
	MaxMessage = 16 << 20 // bytes in a message, a question or one rank's part of a Gather
	MaxTopic   = 1 << 10  // bytes in a topic
)

const (
	defaultSilence = 10 * time.Second
	// beatsPerSilence is how many heartbeats a rank may miss. Silence is counted in
	// the listener's own beats, not by the clock, so its own pauses count as one.
	beatsPerSilence = 8
)

// Config describes one rank of a job.
type Config struct {
	Rank, Size int
	// Secret admits a process to the job; the TLS keys derive from it. It is never logged.
	Secret []byte
	// Address is the host:port at which rank 0 introduces the ranks. If it is empty the
	// job is on one host, and meets at an abstract Unix socket named after Secret.
	Address string
	// Interfaces and Sockets.Family choose the addresses that a rank advertises to other
	// hosts, and Sockets.Ports where it listens for them.
	Interfaces config.Filter
	Sockets    config.Sockets
	// Card holds facts about this rank. Every rank gets all cards.
	Card []byte
	// Silence is how long a neighbour may be silent before it is lost. Zero means 10 s.
	Silence time.Duration
	// Log receives progress and warnings. Nil discards them.
	Log *slog.Logger

	// The callbacks are optional. They run on the plane's goroutines, must not block or
	// call Close, and may run before Join returns, but not after Close does.

	// Answer serves Ask. It may run concurrently, and more than once for one question.
	Answer func(question []byte) []byte
	// Failed reports the first cause of failure, local or remote, at most once.
	Failed func(Cause)
	// Revised follows Failed whenever Verdict or Departed has changed.
	Revised func()
	// Lost reports every rank that dies or falls silent, this one too. Failed comes first.
	Lost func(Cause)
	// Left reports that another rank closed in good order after that many calls.
	// If that rank knew of a failure, Failed comes first.
	Left func(rank int, calls uint64)
	// Waiting says now and then, in words, whom Join waits for.
	Waiting func(absent string)
	// Report serves goccl status. It may run concurrently, and take up to a second.
	Report func() []byte
}

// checked returns the configuration with its defaults filled in.
func (c Config) checked() (Config, error) {
	switch {
	case c.Size < 1 || c.Size > MaxSize:
		return c, fmt.Errorf("a job has 1 to %d ranks, not %d", MaxSize, c.Size)
	case c.Rank < 0 || c.Rank >= c.Size:
		return c, fmt.Errorf("rank %d is outside a job of %d ranks", c.Rank, c.Size)
	case len(c.Secret) == 0:
		return c, errors.New("the job's secret is empty")
	case len(c.Card) > MaxCard:
		return c, fmt.Errorf("a card of %d bytes is over the limit of %d", len(c.Card), MaxCard)
	case c.Silence < 0:
		return c, fmt.Errorf("the silence limit %v is negative", c.Silence)
	}
	if c.Address != "" {
		_, port, err := net.SplitHostPort(c.Address)
		if n, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil || n == 0 {
			return c, fmt.Errorf("rendezvous address %q is not host:port with a port from 1 to 65535", c.Address)
		}
	}
	if c.Silence == 0 {
		c.Silence = defaultSilence
	}
	if c.Log == nil {
		c.Log = slog.New(slog.DiscardHandler)
	}
	return c, nil
}

// beat is the time between heartbeats.
func (c *Config) beat() time.Duration {
	return max(c.Silence/beatsPerSilence, time.Millisecond)
}

func (c *Config) isRank(rank int64) bool { return rank >= 0 && rank < int64(c.Size) }

// scaled lengthens a delay with the job's size: news crosses more hops, and more ranks
// compete for the cores.
func (c *Config) scaled(base, perRank time.Duration) time.Duration {
	return base + perRank*time.Duration(min(c.Size, 1024))
}
