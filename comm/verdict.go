package comm

import (
	"errors"

	"github.com/goccl/goccl/internal/control"
)

// firstCause returns the error that all ranks report, or nil if there has been none.
// Ranks may fail at the same time, so it can take a moment until they agree.
func (c *Comm) firstCause() error {
	c.mu.Lock()
	failure, own := c.failure, c.proposed
	c.mu.Unlock()
	if failure == nil || errors.Is(failure, ErrClosed) {
		return failure
	}
	// The rank that met an error has more of it than its words.
	own.Text = control.Printable(own.Text)
	if cause, known := c.plane.Verdict(); known && cause != own {
		return c.errorOf(cause)
	}
	return failure
}
