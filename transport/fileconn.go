package transport

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/hostmem"
)

// FileConn carries notes between two processes, each with at most one file.
type FileConn struct{ *net.UnixConn }

// Note is a message on a FileConn. Its meaning is the user's.
type Note [11]uint64

// Put sends a note. The file may be nil, and stays the caller's.
func (c *FileConn) Put(note Note, file *os.File) error {
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	msg, err := binary.Append(nil, binary.NativeEndian, note)
	if err == nil {
		_, _, err = c.WriteMsgUnix(msg, rights, nil)
	}
	return err
}

// Get receives a note. The file, if any, is the caller's to close.
func (c *FileConn) Get() (Note, *os.File, error) {
	var note Note
	msg, rights := hostmem.AsBytes(note[:]), make([]byte, unix.CmsgSpace(4))
	n, rightsLen, flags, _, err := c.ReadMsgUnix(msg, rights)
	switch {
	case err != nil:
		return note, nil, err
	case flags&unix.MSG_CTRUNC != 0:
		return note, nil, errors.New("too many open files to receive one more; raise ulimit -n")
	case n != len(msg):
		return note, nil, fmt.Errorf("a note of %d bytes: the peer has closed the link", n)
	case rightsLen == 0:
		return note, nil, nil
	}
	control, err := unix.ParseSocketControlMessage(rights[:rightsLen])
	if err != nil {
		return note, nil, err
	}
	fds, err := unix.ParseUnixRights(&control[0])
	if err != nil {
		return note, nil, err
	}
	return note, os.NewFile(uintptr(fds[0]), "goccl peer"), nil
}

// HungUp reports whether the peer has closed its end, or all its threads have exited.
func (c *FileConn) HungUp() (hungUp bool) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // nothing is known of a closed socket
			polled := []unix.PollFd{{Fd: int32(fd)}}
			_, err := unix.Poll(polled, 0)
			hungUp = err == nil && polled[0].Revents&unix.POLLHUP != 0
		})
	}
	return hungUp
}

// Swap sends a note with a file, and returns the peer's.
func (c *FileConn) Swap(ctx context.Context, note Note, file *os.File) (Note, *os.File, error) {
	defer context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Now()) })()
	if err := c.Put(note, file); err != nil {
		return note, nil, err
	}
	note, file, err := c.Get()
	if err == nil && file == nil {
		err = errors.New("the peer sent no file")
	}
	return note, file, err
}

// SwapMemory makes size bytes of shared memory at each end, and maps both. Ours
// lies on node. The caller releases them with hostmem.Unmap.
func (c *FileConn) SwapMemory(ctx context.Context, size int, node hostmem.Node) (ours, theirs []byte, err error) {
	ourFile, err := node.NewFile(size)
	if err != nil {
		return nil, nil, err
	}
	defer ourFile.Close()
	_, theirFile, err := c.Swap(ctx, Note{}, ourFile)
	if err != nil {
		return nil, nil, err
	}
	defer theirFile.Close()
	if theirs, err = hostmem.Map(theirFile); err != nil {
		return nil, nil, err
	}
	if len(theirs) != size {
		err = fmt.Errorf("the peer's inbox has %d bytes, ours %d", len(theirs), size)
	} else {
		ours, err = hostmem.Map(ourFile)
	}
	if err != nil {
		return nil, nil, errors.Join(err, hostmem.Unmap(theirs))
	}
	return ours, theirs, nil
}
