package ib

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

// bell wakes a channel's owner, for a completion or when another goroutine rings.
// Completion channels leave the set by being closed, also under a sleeper.
type bell struct{ set, event int }

func newBell() (*bell, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	b := &bell{set: set}
	if b.event, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, errors.Join(err, unix.Close(set))
	}
	if err := b.watch(b.event); err != nil {
		return nil, errors.Join(err, b.close())
	}
	return b, nil
}

func (b *bell) watch(fd int) error {
	return unix.EpollCtl(b.set, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
}

func (b *bell) ring() {
	one := [8]byte{1}
	_, _ = unix.Write(b.event, one[:]) // a full counter rings too
}

// reset must come before the look at what one waits for.
func (b *bell) reset() {
	var count [8]byte
	_, _ = unix.Read(b.event, count[:]) // it may not have rung
}

func (b *bell) wait(limit time.Duration) {
	fds, timeout := [1]unix.PollFd{{Fd: int32(b.set), Events: unix.POLLIN}}, unix.NsecToTimespec(int64(limit))
	_, _ = unix.Ppoll(fds[:], &timeout, nil) // every outcome means: look again
}

func (b *bell) close() error { return errors.Join(unix.Close(b.set), unix.Close(b.event)) }
