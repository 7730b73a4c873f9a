package comm

import (
	"context"
	"errors"
	"fmt"

	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/scope"
)

var (
	// ErrArgument marks a call that was refused as it stood. The communicator
	// and the buffers are as they were.
	ErrArgument = errors.New("goccl: bad argument")
	// ErrMismatch says that ranks disagreed about a call.
	ErrMismatch = errors.New("goccl: ranks disagree")
	// ErrOutsider says that the job has lost a rank that is not in this communicator,
	// which came from [Comm.Split]. [Comm.Shrink] replaces it.
	ErrOutsider = errors.New("goccl: the job has lost a rank of another communicator")
	// ErrClosed says that this communicator is closed.
	ErrClosed = errors.New("goccl: the communicator is closed")
	// ErrBusy says that another goroutine is in a call of this communicator.
	// The refused call has had no effect.
	ErrBusy = errors.New("goccl: another goroutine is using the communicator")
)

// RankError says that a rank has failed the job: it died, fell silent, closed
// early, met an error, or its context ended. In the last case the error wraps
// [context.Canceled] or [context.DeadlineExceeded], on every rank.
type RankError struct {
	Rank int // the rank at fault
	Err  error
}

func (e *RankError) Error() string { return fmt.Sprintf("goccl: rank %d: %v", e.Rank, e.Err) }
func (e *RankError) Unwrap() error { return e.Err }

func refuse(why string) error { return fmt.Errorf("%w: %s", ErrArgument, why) }

// remoteError is another rank's error, of which only the words have travelled.
type remoteError struct {
	text string
	kind error
}

func (e remoteError) Error() string { return e.text }
func (e remoteError) Unwrap() error { return e.kind }

func errorOf(cause control.Cause) error {
	remote := remoteError{text: cause.Text}
	if cause.Rank == scope.Outsider {
		return fmt.Errorf("goccl: %w", remoteError{cause.Text, ErrOutsider})
	}
	switch cause.Reason {
	case control.Mismatch:
		return fmt.Errorf("%w: %s", ErrMismatch, cause.Text)
	case control.Cancelled:
		remote.kind = context.Canceled
	case control.DeadlineExceeded:
		remote.kind = context.DeadlineExceeded
	}
	return &RankError{cause.Rank, remote}
}
