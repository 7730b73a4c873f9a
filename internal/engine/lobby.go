package engine

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// GuestLanes is a guest's thread blocks: one to send and one to receive.
const GuestLanes = 2

// lobbyLimit is how long a guest waits for a place. Those inside may be waiting
// for ranks on which they wait for this guest.
const lobbyLimit = 2 * time.Second

// Lobby is the thread blocks of a rank that no engine owns. Engines that have
// none of their own are its guests, and take turns.
type Lobby struct {
	// Places returns how many guests' kernels fit at once.
	Places func() int

	mu     sync.Mutex
	inside []*Device // those that may still be launching or running
}

// enter takes a place, which lasts while d is launching or busy.
func (l *Lobby) enter(ctx context.Context, d *Device) error {
	start := time.Now()
	return d.await(ctx, func() (bool, error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.inside = slices.DeleteFunc(l.inside, func(guest *Device) bool { return !guest.launching.Load() && !guest.busy() })
		if !slices.Contains(l.inside, d) {
			if places := l.Places(); len(l.inside) < places {
				l.inside = append(l.inside, d)
			} else if time.Since(start) < lobbyLimit {
				return false, nil
			} else {
				return false, fmt.Errorf("too many communicators have calls on GPU %d at once: besides those with thread blocks "+
					"of their own it has room for %d; close some, or use fewer at a time", d.GPU.Ordinal, places)
			}
		}
		d.launching.Store(true)
		return true, nil
	})
}

func (l *Lobby) forget(d *Device) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inside = slices.DeleteFunc(l.inside, func(guest *Device) bool { return guest == d })
}
