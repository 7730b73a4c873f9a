// Package bell wakes a goroutine that polls, for a descriptor or when another goroutine rings.
package bell

import (
	"errors"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Bell is a set of descriptors. They leave it by being closed, also under a sleeper.
type Bell struct{ set, event int }

// New returns an empty set.
func New() (*Bell, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	b := &Bell{set: set}
	if b.event, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, errors.Join(err, unix.Close(set))
	}
	if err := b.Watch(b.event); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

// Watch rings for as long as fd can be read.
func (b *Bell) Watch(fd int) error { return b.add(fd, unix.EPOLLIN) }

// WatchArrivals rings whenever something has come to fd, until Arrivals has told of it.
func (b *Bell) WatchArrivals(fd int) error { return b.add(fd, unix.EPOLLIN|unix.EPOLLET) }

func (b *Bell) add(fd int, events uint32) error {
	return unix.EpollCtl(b.set, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

// Arrivals returns, in room, the descriptors that are ringing. It does not wait.
func (b *Bell) Arrivals(room []unix.EpollEvent) []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(b.set), uintptr(unsafe.Pointer(&room[0])), uintptr(len(room)), 0, 0, 0)
	if errno != 0 { // a signal
		return nil
	}
	return room[:n]
}

// Ring ends the present Wait, or the next.
func (b *Bell) Ring() {
	one := [8]byte{1}
	_, _ = unix.Write(b.event, one[:]) // a full counter rings too
}

// Reset must come before the look at what one waits for.
func (b *Bell) Reset() {
	var count [8]byte
	_, _ = unix.Read(b.event, count[:]) // it may not have rung
}

// Wait returns when the bell rings, or after limit.
func (b *Bell) Wait(limit time.Duration) {
	fds, timeout := [1]unix.PollFd{{Fd: int32(b.set), Events: unix.POLLIN}}, unix.NsecToTimespec(int64(limit))
	_, _ = unix.Ppoll(fds[:], &timeout, nil) // every outcome means: look again
}

// Close leaves the watched descriptors open.
func (b *Bell) Close() error { return errors.Join(unix.Close(b.set), unix.Close(b.event)) }
