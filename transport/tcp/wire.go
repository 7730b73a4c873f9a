package tcp

import (
	"crypto/tls"
	"errors"
	"io"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A wire is a stream that its owner polls. Send and receive move what they can of head
// and then body, and return how much. Bytes that send did not take must be offered again.
// One goroutine may send while another receives.
type wire interface {
	send(head, body []byte) (int, error)
	receive(head, body []byte) (int, error)
	// sleep returns when a chosen direction may have become ready, or after limit.
	sleep(in, out bool, limit time.Duration)
	sockets() []int
	// closeWrite shows the peer an end of file. Any send then fails.
	closeWrite()
	close() error
}

type plainWire struct {
	fds     []int
	in, out cursor
}

func (w *plainWire) send(head, body []byte) (int, error) {
	return w.move(unix.SYS_SENDMSG, &w.out, head, body)
}

func (w *plainWire) receive(head, body []byte) (int, error) {
	return w.move(unix.SYS_RECVMSG, &w.in, head, body)
}

// move goes from stripe to stripe until a socket is not ready.
func (w *plainWire) move(call uintptr, at *cursor, head, body []byte) (moved int, _ error) {
	for {
		room := at.room(len(w.fds))
		first, second := clip(head, body, room)
		n, err := transfer(call, w.fds[at.socket], first, second)
		at.advance(n, len(w.fds))
		moved += n
		if head, body = skip(head, body, n); n < room || len(head)+len(body) == 0 {
			return moved, err
		}
	}
}

// transfer makes one recvmsg or sendmsg. It returns 0 if the socket is not ready.
func transfer(call uintptr, fd int, head, body []byte) (int, error) {
	var iov [2]unix.Iovec
	iov[0].Base, iov[1].Base = unsafe.SliceData(head), unsafe.SliceData(body)
	iov[0].SetLen(len(head))
	iov[1].SetLen(len(body))
	msg := unix.Msghdr{Iov: &iov[0], Iovlen: 2}
	tellRaceDetector()
	n, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	tellRaceDetector()
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return 0, nil
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.ErrUnexpectedEOF
	}
	return int(n), nil
}

func (w *plainWire) sleep(in, out bool, limit time.Duration) {
	fds := [2]unix.PollFd{{Fd: -1, Events: unix.POLLIN}, {Fd: -1, Events: unix.POLLOUT}}
	if in {
		fds[0].Fd = int32(w.fds[w.in.socket])
	}
	if out {
		fds[1].Fd = int32(w.fds[w.out.socket])
	}
	timeout := unix.NsecToTimespec(int64(limit))
	_, _ = unix.Ppoll(fds[:], &timeout, nil) // every outcome means: look again
}

func (w *plainWire) sockets() []int { return w.fds }

func (w *plainWire) closeWrite() {
	for _, fd := range w.fds {
		_ = unix.Shutdown(fd, unix.SHUT_WR) // it fails only if the peer has closed already
	}
}

func (w *plainWire) close() (err error) {
	for _, fd := range w.fds {
		err = errors.Join(err, unix.Close(fd))
	}
	return err
}

// sealedWire runs TLS without blocking. A tls.Conn resumes a read after a temporary
// error but never a write, so its records go to a buffer first.
type sealedWire struct {
	*plainWire
	secured *tls.Conn

	mu      sync.Mutex // guards records, to which a read adds if it sends an alert
	records []byte     // of which the first `written` have left
	written int
	sealed  int  // the bytes in records, which count as sent once all has left
	starved bool // secured holds nothing that can be read
}

// sealBytes is how much is encrypted ahead of the sockets.
const sealBytes = 64 << 10

// errNotReady is a temporary net.Error.
var errNotReady error = unix.EAGAIN

// Read and Write serve secured.
func (w *sealedWire) Read(b []byte) (int, error) {
	n, err := w.plainWire.receive(nil, b)
	switch {
	case n > 0:
		return n, nil // an error recurs
	case err == nil:
		return 0, errNotReady
	}
	return 0, err
}

func (w *sealedWire) Write(b []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records = append(w.records, b...)
	return len(b), nil
}

func (w *sealedWire) send(head, body []byte) (sent int, _ error) {
	for len(head)+len(body) > 0 {
		if w.sealed == 0 {
			first, second := clip(head, body, sealBytes)
			for _, part := range [...][]byte{first, second} {
				if _, err := w.secured.Write(part); err != nil {
					return sent, err
				}
				w.sealed += len(part)
			}
		}
		if all, err := w.flush(); !all {
			return sent, err
		}
		sent += w.sealed
		head, body = skip(head, body, w.sealed)
		w.sealed = 0
	}
	return sent, nil
}

// flush reports whether all records have left.
func (w *sealedWire) flush() (bool, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	n, err := w.plainWire.send(nil, w.records[w.written:])
	if w.written += n; w.written < len(w.records) {
		return false, err
	}
	w.records, w.written = w.records[:0], 0
	return true, nil
}

func (w *sealedWire) receive(head, body []byte) (received int, _ error) {
	for len(head)+len(body) > 0 {
		into := head
		if len(head) == 0 {
			into = body
		}
		n, err := w.secured.Read(into)
		received += n
		if w.starved = errors.Is(err, errNotReady); w.starved {
			break
		} else if err != nil {
			return received, err
		}
		head, body = skip(head, body, n)
	}
	return received, nil
}

func (w *sealedWire) sleep(in, out bool, limit time.Duration) {
	if !in || w.starved {
		w.plainWire.sleep(in, out, limit)
	}
}
