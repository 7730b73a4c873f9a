package cuda

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/hostmem"
)

// A Child is a process that runs one kernel for us, in a context of its own. A kernel
// that is stuck ends only with its process, and one that faults ruins it.
//
// A library has no program of its own, so the child is the user's executable. A C
// constructor stops it before any Go code has run, and makes the driver calls that we
// send it. It takes one call at a time. After an error it can only be closed.
type Child struct {
	process *os.Process
	ended   chan struct{}
	fate    error // set before ended is closed
	conn    *net.UnixConn

	// What the calls' pointers point to lies in memory, which the child maps at base.
	memory []byte
	desk   *desk
	base   uintptr

	device   int32
	mappings []mapping
}

type mapping struct {
	ptr  Ptr
	size int
}

// desk starts a Child's memory. The module's image follows.
type desk struct {
	count, device           int32
	uuid                    [16]byte
	context, module, kernel uintptr
	name                    [256]byte
	handle                  uint64
	ptr                     Ptr
	access                  accessDesc
	config                  launchConfig
	extra                   [5]uintptr // a launchExtra, with the child's addresses
	size                    int
	args                    [4096]byte
}

// These mirror child_cgo.go.
const (
	childVariable = "GOCCL_CHILD_DRIVER"
	passedFD      = 5 // where the file that comes with a request is put
)

type request struct {
	name [64]byte
	args [6]uintptr
}

// exitLimit is how long Close waits for the GPU to be free of the child. A driver can
// hold it for any time.
const exitLimit = 500 * time.Millisecond

// StartChild returns a child that has loaded the named kernel of an image on d's GPU.
func (d *Device) StartChild(ctx context.Context, image []byte, kernel string) (*Child, error) {
	if !diverts() {
		return nil, errors.New("goccl is not part of the process's executable")
	}
	const imageAt = unsafe.Sizeof(desk{})
	file, err := hostmem.NewFile(int(imageAt) + len(image) + 1) // PTX ends in a zero byte
	if err != nil {
		return nil, err
	}
	defer file.Close()
	c := &Child{ended: make(chan struct{})}
	if c.memory, err = hostmem.Map(file); err != nil {
		return nil, err
	}
	c.desk = &hostmem.As[desk](c.memory)[0]
	copy(c.memory[imageAt:], image)
	copy(c.desk.name[:len(c.desk.name)-1], kernel)
	if err = c.spawn(file, d.MPS); err == nil {
		c.base, err = c.hear(ctx)
	}
	if err == nil {
		err = c.find(ctx, d.UUID)
	}
	if err == nil {
		err = c.load(ctx, &c.memory[imageAt])
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Child) spawn(memory *os.File, mps bool) error {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "child"), os.NewFile(uintptr(fds[1]), "parent")
	defer ours.Close()
	defer theirs.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		return err
	}
	c.conn = conn.(*net.UnixConn)
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{"goccl-probe"}, Env: append(os.Environ(), childVariable+"="+libraryPath),
		ExtraFiles: []*os.File{theirs, memory}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if mps { // whose clients share their faults
		cmd.Env = append(cmd.Env, "CUDA_MPS_PIPE_DIRECTORY=/proc/self/none")
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	c.process = cmd.Process
	go func() {
		c.fate = cmd.Wait()
		close(c.ended)
	}()
	return nil
}

// find goes by UUID: the environment, and so the ordinals, may have changed since our start.
func (c *Child) find(ctx context.Context, uuid [16]byte) error {
	k := c.desk
	if err := cmp.Or(c.call(ctx, cuInit, val(0)), c.call(ctx, cuDeviceGetCount, ref(&k.count))); err != nil {
		return err
	}
	for ordinal := range k.count {
		err := cmp.Or(c.call(ctx, cuDeviceGet, ref(&k.device), val(ordinal)), c.call(ctx, cuDeviceGetUUID, ref(&k.uuid), val(k.device)))
		if c.device = k.device; err != nil || k.uuid == uuid {
			return err
		}
	}
	return errors.New("a child process does not see the GPU")
}

func (c *Child) load(ctx context.Context, image *byte) error {
	k := c.desk
	if err := c.call(ctx, cuDevicePrimaryCtxRetain, ref(&k.context), val(c.device)); err != nil {
		return err
	}
	if err := cmp.Or(c.call(ctx, cuCtxSetCurrent, val(k.context)), c.call(ctx, cuModuleLoadData, ref(&k.module), ref(image))); err != nil {
		return err
	}
	return c.call(ctx, cuModuleGetFunction, ref(&k.kernel), val(k.module), ref(&k.name))
}

// Import is Device.Import in the child. The mapping lasts until Unmap.
func (c *Child) Import(ctx context.Context, file *os.File, size int) (Ptr, error) {
	k := c.desk
	rights := unix.UnixRights(int(file.Fd()))
	if err := c.send(ctx, cuMemImportFromShareableHandle, rights, ref(&k.handle), val(passedFD), val(handlePosixFD)); err != nil {
		return 0, err
	}
	if err := c.call(ctx, cuMemAddressReserve, ref(&k.ptr), val(size), val(0), val(0), val(0)); err != nil {
		return 0, err
	}
	c.mappings, k.access = append(c.mappings, mapping{k.ptr, size}), accessDesc{location{locationDevice, c.device}, accessReadWrite}
	return k.ptr, cmp.Or(
		c.call(ctx, cuMemMap, val(k.ptr), val(size), val(0), val(k.handle), val(0)),
		c.call(ctx, cuMemSetAccess, val(k.ptr), val(size), ref(&k.access), val(1)),
		c.call(ctx, cuMemRelease, val(k.handle)),
	)
}

// Unmap undoes every Import.
func (c *Child) Unmap(ctx context.Context) (err error) {
	for _, m := range c.mappings {
		err = cmp.Or(err, c.call(ctx, cuMemUnmap, val(m.ptr), val(m.size)), c.call(ctx, cuMemAddressFree, val(m.ptr), val(m.size)))
	}
	c.mappings = nil
	return err
}

// Run launches the kernel as Device.Launch does, and waits for it.
func (c *Child) Run(ctx context.Context, blocks, threads, sharedBytes int, args []byte) error {
	k := c.desk
	if err := checkShape(blocks, threads, sharedBytes); err != nil {
		return err
	}
	if k.size = copy(k.args[:], args); k.size < len(args) {
		return badSize(len(args))
	}
	k.config = launchConfig{grid: [3]uint32{uint32(blocks), 1, 1}, block: [3]uint32{uint32(threads), 1, 1}, sharedBytes: uint32(sharedBytes)}
	k.extra = [...]uintptr{launchBufferPointer, c.word(ref(&k.args)), launchBufferSize, c.word(ref(&k.size)), launchEnd}
	if err := c.call(ctx, cuLaunchKernel, ref(&k.config), val(k.kernel), val(0), ref(&k.extra)); err != nil {
		return err
	}
	return c.call(ctx, cuStreamSynchronize, val(0))
}

// word returns an argument as the child must pass it. A pointer must be into c.memory.
func (c *Child) word(a arg) uintptr {
	if a.pointer == nil {
		return a.integer
	}
	return uintptr(a.pointer) - hostmem.Address(c.memory) + c.base
}

func (c *Child) call(ctx context.Context, s *symbol, args ...arg) error {
	return c.send(ctx, s, nil, args...)
}

func (c *Child) send(ctx context.Context, s *symbol, rights []byte, args ...arg) error {
	var r request
	copy(r.name[:], s.name)
	for i, a := range args {
		r.args[i] = c.word(a)
	}
	if _, _, err := c.conn.WriteMsgUnix(hostmem.AsBytes([]request{r}), rights, nil); err != nil {
		return c.explain(ctx, err)
	}
	result, err := c.hear(ctx)
	if err != nil {
		return err
	}
	return s.check(int(int32(result)))
}

func (c *Child) hear(ctx context.Context) (uintptr, error) {
	stop := context.AfterFunc(ctx, func() { _ = c.conn.SetDeadline(time.Now()) })
	var reply [1]uintptr
	if _, err := c.conn.Read(hostmem.AsBytes(reply[:])); !stop() || err != nil {
		return 0, c.explain(ctx, err)
	}
	return reply[0], nil
}

// explain says why the socket has failed.
func (c *Child) explain(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case (errors.Is(err, io.EOF) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET)) && c.awaitEnd() && c.fate != nil:
		return fmt.Errorf("the child process ended: %w", c.fate)
	}
	return fmt.Errorf("the child process: %w", err)
}

func (c *Child) awaitEnd() bool {
	select {
	case <-c.ended:
		return true
	case <-time.After(exitLimit):
		return false
	}
}

// Close kills the child, whatever it is doing.
func (c *Child) Close() (err error) {
	if c.conn != nil {
		err = c.conn.Close()
	}
	if c.process != nil {
		_ = c.process.Kill() // it may have ended
		c.awaitEnd()
	}
	return errors.Join(err, hostmem.Unmap(c.memory))
}
