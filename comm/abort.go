package comm

import (
	"cmp"
	"errors"

	"github.com/goccl/goccl/internal/control"
)

// Abort fails the communicator on every rank, for a reason of the caller's own. The
// others get a [RankError] with this rank and the text of why, and no longer wait for
// it. Unlike Close it leaves the rank free to take part in [Comm.Shrink].
//
// It may be called at any time, and does not wait for calls to end. After an earlier
// failure it does nothing.
func (c *Comm) Abort(why error) {
	if c.Err() != nil {
		return
	}
	why = cmp.Or(why, errors.New("it called Abort"))
	c.abort(control.Cause{Reason: control.Broken, Rank: c.rank, Text: control.Printable(why.Error())}, &RankError{c.rank, why})
}
