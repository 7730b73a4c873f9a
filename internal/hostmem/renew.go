package hostmem

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
)

var (
	// detachments counts the regions that are detached and still in use.
	detachments atomic.Int64
	// renewing keeps apart calls that have the same allocation as their input.
	renewing sync.Mutex
)

// AnyDetached reports whether [Renew] could have anything to do.
func AnyDetached() bool { return detachments.Load() > 0 }

// Renew makes a detached allocation one that peers can map again, by moving it to a new
// file. A write during the move would be lost, so it acts only if b, which nobody may be
// writing, is the whole allocation. If memory is short it does nothing.
func Renew(b []byte) error {
	if len(b) == 0 || wholeAndDetached(b) == nil {
		return nil
	}
	renewing.Lock()
	defer renewing.Unlock()
	old := wholeAndDetached(b)
	if old == nil {
		return nil
	}
	file, err := NewFile(len(old.mem))
	if err != nil {
		return nil //nolint:nilerr // the allocation stays as it is
	}
	if _, err = file.WriteAt(b, 0); err == nil {
		// The old pages stay whole for peers that are reading them, and go with the last mapping.
		old.retire()
		err = mapOver(old.mem, file)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("moving an allocation back to shared memory: %w", err), file.Close())
	}
	regionsMu.Lock()
	defer regionsMu.Unlock()
	at, _ := search(Address(b))
	regions[at] = &Region{ID: lastID.Add(1), File: file, mem: old.mem, size: old.size}
	changes.Add(1)
	detachments.Add(-1)
	return old.File.Close()
}

func wholeAndDetached(b []byte) *Region {
	regionsMu.RLock()
	defer regionsMu.RUnlock()
	if at, found := search(Address(b)); found && regions[at].Detached() && len(b) == regions[at].size {
		return regions[at]
	}
	return nil
}
