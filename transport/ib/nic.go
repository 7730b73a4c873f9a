package ib

import (
	"errors"
	"sync"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/verbs"
)

// nic is a device that is open for as long as any link of the process uses it.
type nic struct {
	*verbs.Device
	name string

	// Guarded by nics.
	users   int
	regions map[*hostmem.Region]*verbs.MR // nil where registration has failed
	buffers map[*gpuBuffer]*verbs.MR      // likewise
}

var nics = struct {
	sync.Mutex
	open        map[string]*nic
	regionBytes int64
	buffers     []*gpuBuffer // oldest first
	watch       sync.Once
}{open: map[string]*nic{}}

func openNIC(name string) (*nic, error) {
	nics.watch.Do(func() { hostmem.OnFree(forgetRegion) })
	nics.Lock()
	defer nics.Unlock()
	if nics.open[name] == nil {
		device, err := verbs.Open(name)
		if err != nil {
			return nil, err
		}
		nics.open[name] = &nic{Device: device, name: name, regions: map[*hostmem.Region]*verbs.MR{}, buffers: map[*gpuBuffer]*verbs.MR{}}
	}
	nics.open[name].users++
	return nics.open[name], nil
}

func (n *nic) release() (err error) {
	nics.Lock()
	defer nics.Unlock()
	if n.users--; n.users > 0 {
		return nil
	}
	for r := range n.regions {
		err = errors.Join(err, n.forget(r))
	}
	for b := range n.buffers {
		err = errors.Join(err, n.forgetBuffer(b))
	}
	delete(nics.open, n.name)
	return errors.Join(err, n.Close())
}

func (n *nic) register(mem []byte, access verbs.Access) (*verbs.MR, error) {
	return n.Register(hostmem.Address(mem), len(mem), access)
}

// region returns the registration of r, or nil if it cannot have one. It lasts
// until r is freed or the device is closed.
func (n *nic) region(r *hostmem.Region) *verbs.MR {
	nics.Lock()
	defer nics.Unlock()
	mr, tried := n.regions[r]
	if size := int64(len(r.Bytes())); !tried && size <= regionShare()-nics.regionBytes {
		if mr, _ = n.register(r.Bytes(), verbs.LocalWrite|verbs.RemoteWrite); mr != nil { // else it is copied
			nics.regionBytes += size
		}
		n.regions[r] = mr
	}
	return mr
}

func (n *nic) forget(r *hostmem.Region) error {
	mr := n.regions[r]
	if delete(n.regions, r); mr == nil {
		return nil
	}
	nics.regionBytes -= int64(len(r.Bytes()))
	return mr.Close()
}

func forgetRegion(r *hostmem.Region) {
	nics.Lock()
	defer nics.Unlock()
	for _, n := range nics.open {
		_ = n.forget(r) // at worst the old pages stay pinned; no key of theirs is used again
	}
}
