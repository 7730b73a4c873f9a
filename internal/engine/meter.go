package engine

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/kernels/gpu"
)

// meter counts a link's payload, and outlives the link. It has one writer at a time.
type meter struct {
	read, written atomic.Uint64
	peer          int
	transport     config.Transports
	// Of a device link, whose kernels count in their rows of the link table.
	owner *Device
	rows  cuda.Ptr
	lanes int
	_     [72]byte // another rank's meter must not share the cache line
}

func count(word *atomic.Uint64, bytes int) { spin.Publish64(word, word.Load()+uint64(bytes)) }

// meters lists those of all links that a rank has had.
type meters struct {
	mu  sync.Mutex
	all []*meter // append-only
}

func (m *meters) add(one *meter) *meter {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.all = append(m.all, one)
	return one
}

func (m *meters) list() []*meter {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clip(m.all)
}

// Metered describes every link that the rank has had for one kind of memory, those
// for device memory as of the last [Device.ReadMeters]. Any goroutine may call it.
func (r *Rank) Metered(device bool) []Traffic {
	var all []Traffic
	for _, m := range r.meters.list() {
		if (m.owner != nil) == device {
			all = append(all, Traffic{m.peer, m.transport, m.read.Load(), m.written.Load()})
		}
	}
	return all
}

// meterWindow is the pinned memory through which rows are read. A copy to other
// memory could hold the driver's locks while a peer needs them for a launch.
type meterWindow struct {
	turn chan struct{} // holds a token while the window is in use, and for good once closed
	rows []gpu.Link
	ptr  cuda.Ptr
}

// ReadMeters fetches what the kernels that have ended have counted. It waits for no
// kernel, and at most for limit for the driver. Any goroutine may call it.
func (d *Device) ReadMeters(limit time.Duration) {
	d.mu.Lock()
	closed := d.closed
	d.mu.Unlock()
	if closed {
		return
	}
	late := time.After(limit)
	select {
	case d.window.turn <- struct{}{}:
	case <-late:
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = d.readMeters() // the calls report a broken GPU
		<-d.window.turn
	}()
	select {
	case <-done:
	case <-late:
	}
}

// readMeters needs the window's turn.
func (d *Device) readMeters() error {
	for _, m := range d.meters.list() {
		if m.owner != d {
			continue
		}
		var read, written uint64
		for lane := 0; lane < m.lanes; lane += len(d.window.rows) {
			rows := d.window.rows[:min(len(d.window.rows), m.lanes-lane)]
			err := d.GPU.CopyAsync(d.window.ptr, m.rows+cuda.Ptr(lane*gpu.LinkBytes), len(hostmem.AsBytes(rows)), d.setUp)
			if err == nil {
				err = d.GPU.Sync(d.setUp)
			}
			if err != nil {
				return err
			}
			for _, row := range rows {
				read, written = read+row.Read, written+row.Written
			}
		}
		m.read.Store(read)
		m.written.Store(written)
	}
	return nil
}

// closeMeters takes the last reading.
func (d *Device) closeMeters() {
	d.window.turn <- struct{}{}
	_ = d.readMeters() // Close reports a broken GPU
}
