package engine

import (
	"time"

	"github.com/goccl/goccl/kernels"
)

const (
	// timedBytes is the size from which a message is worth two looks at the clock.
	timedBytes = 16 << 10
	// trialEvery is the number of such messages from one trial to the next.
	trialEvery = 32
	// slowStores is the nanoseconds per KiB above which stores may be waiting for another core.
	slowStores = 100
)

var epoch = time.Now()

// stores chooses how long messages are written to one link in shared memory.
//
// Where traffic runs one way, each line must be taken back from the reader's
// cache. Between cores that share no cache, that is much slower than writing to
// memory. The scheduler or a hypervisor can move either end at any time, so the
// choice goes by trial.
type stores struct {
	messages uint
	// Nanoseconds per KiB in the last two trials. The lesser counts, as the
	// other may have been interrupted.
	cached, streamed [2]time.Duration
}

// trial reports whether the next message should bypass the cache, and where to
// note its pace, if anywhere.
func (s *stores) trial() (bypass bool, pace *time.Duration) {
	cached, streamed := min(s.cached[0], s.cached[1]), min(s.streamed[0], s.streamed[1])
	turn, latest := s.messages%trialEvery, s.messages/trialEvery%2
	switch s.messages++; {
	case turn == 0:
		return false, &s.cached[latest]
	case turn == 1 && cached > slowStores:
		return true, &s.streamed[latest]
	}
	return cached > slowStores && cached > 2*streamed, nil
}

// write copies src to the one buffer in message.
func (s *stores) write(message [][]byte, src []byte) {
	bypass, pace := s.trial()
	if pace == nil {
		kernels.Copy(message, src, int(word(bypass)))
		return
	}
	start := time.Since(epoch)
	kernels.Copy(message, src, int(word(bypass)))
	*pace = (time.Since(epoch) - start) / time.Duration(len(src)>>10)
}

// copyLong is a Copy step of timedBytes or more.
func copyLong(s *hostStep, dsts [][]byte, src []byte, streamed int) {
	for i := range s.dsts {
		switch o := &s.dsts[i]; {
		case &dsts[i][0] == &src[0]: // in place
		case !o.direct() && o.peer.mapper != nil:
			o.peer.stores.write(dsts[i:i+1], src)
		default:
			kernels.Copy(dsts[i:i+1], src, streamed-i)
		}
	}
}
