package probe

import (
	"context"
	"errors"
	"fmt"
	"time"
)

var errLate = errors.New("did not finish")

// within runs f under a time limit, after which the cause of its context wraps errLate.
// Time for which the process was stopped or starved does not count.
func within(ctx context.Context, limit time.Duration, f func(context.Context) error) error {
	const tick = 20 * time.Millisecond
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		ticks := time.Tick(tick) // drops those that are missed
		for range limit / tick {
			select {
			case <-ticks:
			case <-ctx.Done():
				return
			}
		}
		cancel(fmt.Errorf("%w within %v", errLate, limit.Round(100*time.Millisecond)))
	}()
	return f(ctx)
}
