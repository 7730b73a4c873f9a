package cuda

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A Device is a GPU and its primary context, the one that the CUDA runtime and
// the frameworks on it use too. Its fields are read-only.
type Device struct {
	Ordinal      int
	Name         string
	BusID        string // as sysfs spells it: 0000:3b:00.0
	UUID         [16]byte
	SMs          int
	Major, Minor int  // compute capability
	MPS          bool // contexts go through the Multi-Process Service; drivers before 12.3 do not say
	VMM          bool // NewShared and Import work
	StreamOps64  bool // WaitAnyBit64 works
	DMABuf       bool // ExportDMABuf works

	vmmForRDMA bool // NewShared can make memory that a NIC may register
	handle     int32
	context    uintptr
	turns      turns
}

var (
	devicesMu sync.Mutex
	devices   = map[int]*Device{}
	// anyContext serves calls that name no device. It is zero until the first Open.
	anyContext atomic.Uintptr
)

// Open returns the device with the given ordinal, the same one each time. Its
// context lasts as long as the process.
func Open(ordinal int) (*Device, error) {
	count, err := Count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("cuda: no device %d: this process sees %d", ordinal, count)
	}
	devicesMu.Lock()
	defer devicesMu.Unlock()
	if d := devices[ordinal]; d != nil {
		return d, nil
	}
	d := &Device{Ordinal: ordinal}
	if err := d.open(); err != nil {
		return nil, fmt.Errorf("cuda: device %d: %w", ordinal, err)
	}
	devices[ordinal] = d
	anyContext.CompareAndSwap(0, d.context)
	return d, nil
}

func (d *Device) open() error {
	if err := call(cuDeviceGet, ref(&d.handle), val(d.Ordinal)); err != nil {
		return err
	}
	if err := call(cuDevicePrimaryCtxRetain, ref(&d.context), val(d.handle)); err != nil {
		return err
	}
	var name, busID [256]byte
	failures := errors.Join(
		d.call(cuDeviceGetName, ref(&name[0]), val(len(name)), val(d.handle)),
		d.call(cuDeviceGetPCIBusID, ref(&busID[0]), val(len(busID)), val(d.handle)),
		d.call(cuDeviceGetUUID, ref(&d.UUID), val(d.handle)),
	)
	d.Name = unix.ByteSliceToString(name[:])
	d.BusID = strings.ToLower(unix.ByteSliceToString(busID[:]))

	attribute := func(which int) int {
		var value int32
		// A driver older than an attribute calls it invalid; it then counts as zero.
		if err := d.call(cuDeviceGetAttribute, ref(&value), val(which), val(d.handle)); !failedWith(err, errInvalidValue) {
			failures = errors.Join(failures, err)
		}
		return int(value)
	}
	d.SMs, d.Major, d.Minor = attribute(deviceSMs), attribute(deviceMajor), attribute(deviceMinor)
	d.MPS = attribute(deviceMPS) != 0
	d.VMM = attribute(deviceVMM) != 0 && attribute(devicePosixFD) != 0
	d.vmmForRDMA = attribute(deviceVMMForRDMA) != 0
	d.StreamOps64 = attribute(deviceStreamOps64) != 0
	d.DMABuf = attribute(deviceDMABuf) != 0
	return failures
}

// CanAccess reports whether d can address peer's memory. A device can always
// address its own.
func (d *Device) CanAccess(peer *Device) (bool, error) {
	if d == peer {
		return true, nil
	}
	var can int32
	err := d.call(cuDeviceCanAccessPeer, ref(&can), val(d.handle), val(peer.handle))
	return can != 0, err
}

// EnablePeer lets d address what peer.Alloc returns; for a Shared, see Grant.
// Access that d already has is no error.
func (d *Device) EnablePeer(peer *Device) error {
	if d == peer {
		return nil
	}
	if err := d.call(cuCtxEnablePeerAccess, val(peer.context), val(0)); !failedWith(err, errPeerAlreadyEnabled) {
		return err
	}
	return nil
}
