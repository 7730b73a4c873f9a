// Package verbs is a thin binding of libibverbs, which it opens at run time. It
// covers reliable connections and one-sided operations.
//
// Any goroutine may use a Device. A CQ or a QP belongs to one at a time.
package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Load opens the library, once.
var Load = sync.OnceValue(func() error {
	if err := link(); err != nil {
		return err
	}
	for _, s := range symbols {
		if s.address == 0 && s != regDMABuf {
			return s.missing()
		}
	}
	return nil
})

func (s *symbol) missing() error { return fmt.Errorf("libibverbs is too old: it has no %s", s.name) }

// create calls a function that returns an object, or nil and sets errno.
//
//go:uintptrescapes
func (s *symbol) create(args ...uintptr) (unsafe.Pointer, error) {
	if s.address == 0 {
		return nil, s.missing()
	}
	var words [6]uintptr
	copy(words[:], args)
	p, errno := callPointer(s.address, words)
	if p == nil {
		return nil, fmt.Errorf("%s: %w", s.name, cmp.Or(errno, error(unix.EIO)))
	}
	return p, nil
}

// text calls a function that names its argument.
func (s *symbol) text(of uintptr) string {
	p, _ := s.create(of) // nil reads as ""
	return unix.BytePtrToString((*byte)(p))
}

func (s *symbol) destroy(object uintptr) error {
	return check(s.name, callInt(s.address, object, 0, 0, 0, 0))
}

// check takes an error number of either sign: providers differ.
func check(call string, result int) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", call, unix.Errno(max(result, -result)))
}

// Device is an open NIC, with one protection domain.
type Device struct {
	context *cContext
	domain  uintptr
}

// Open opens the device that sysfs lists under name, and no other.
func Open(name string) (*Device, error) {
	if err := Load(); err != nil {
		return nil, err
	}
	var count int32
	list, err := getDeviceList.create(uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return nil, err
	}
	defer callInt(freeDeviceList.address, uintptr(list), 0, 0, 0, 0)
	devices := unsafe.Slice((*uintptr)(list), count)
	at := slices.IndexFunc(devices, func(d uintptr) bool { return getDeviceName.text(d) == name })
	if at < 0 {
		return nil, errors.New("libibverbs does not list the device: its provider library or its file in /dev/infiniband is missing")
	}
	context, err := openDevice.create(devices[at])
	if err != nil {
		return nil, err
	}
	domain, err := allocPD.create(uintptr(context))
	if err != nil {
		return nil, errors.Join(err, closeDevice.destroy(uintptr(context)))
	}
	return &Device{(*cContext)(context), uintptr(domain)}, nil
}

// Close must follow that of everything made on d.
func (d *Device) Close() error {
	return errors.Join(deallocPD.destroy(d.domain), closeDevice.destroy(address(d.context)))
}

// Port is the state of a port.
type Port struct {
	Active bool
	MTU    int // bytes
	LID    uint16
	// Global says that every packet needs a GID, even within an InfiniBand subnet.
	Global bool
}

// Port describes a port. They count from 1.
func (d *Device) Port(number int) (Port, error) {
	var a portAttr
	err := check(queryPort.name, callInt(queryPort.address, address(d.context), uintptr(number), uintptr(unsafe.Pointer(&a)), 0, 0))
	return Port{a.state == portActive, 256 << a.activeMTU >> mtu256, a.lid, a.flags&grhRequired != 0}, err
}

// GIDs returns the addresses that a port has.
func (d *Device) GIDs(port int) ([]GID, error) {
	// The kernel says EINVAL if the table is too short for all ports' entries.
	for room := 64; ; room *= 4 {
		table := make([]GID, room)
		n := callInt(queryGIDTable.address, address(d.context), uintptr(unsafe.Pointer(&table[0])), uintptr(room), 0, unsafe.Sizeof(GID{}))
		if n >= 0 {
			return slices.DeleteFunc(table[:n], func(g GID) bool { return int(g.Port) != port }), nil
		}
		if n != -int(unix.EINVAL) || room >= 1<<16 {
			return nil, check(queryGIDTable.name, n)
		}
	}
}

// MR is registered memory, whose pages stay pinned until Close.
type MR struct {
	LocalKey, RemoteKey uint32
	handle              uintptr
}

// Register pins memory outside the Go heap. With nvidia_peermem it may be a GPU's.
func (d *Device) Register(start uintptr, bytes int, access Access) (*MR, error) {
	return newMR(regMR.create(d.domain, start, uintptr(bytes), uintptr(access)))
}

// RegisterDMABuf registers the first bytes of a dma-buf, which work then
// addresses from start. The caller may close fd at once.
func (d *Device) RegisterDMABuf(fd int, start uintptr, bytes int, access Access) (*MR, error) {
	return newMR(regDMABuf.create(d.domain, 0, uintptr(bytes), start, uintptr(fd), uintptr(access)))
}

func newMR(p unsafe.Pointer, err error) (*MR, error) {
	if err != nil {
		return nil, err
	}
	return &MR{(*cMR)(p).lkey, (*cMR)(p).rkey, uintptr(p)}, nil
}

// Close ends the NIC's access.
func (m *MR) Close() error { return deregMR.destroy(m.handle) }
