package launch

import (
	"errors"
	"fmt"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// A group is a rank and its children: one process group, in a session of its
// own. Outside the terminal's session a rank may read the terminal without
// being stopped, and gets Ctrl-C once, from the launcher.
type group struct {
	id       int
	lifeline [2]int
	reaped   bool // the rank itself has exited
	gone     bool // id may belong to another process now
}

func startGroup(cmd *exec.Cmd) (*group, error) {
	g := &group{}
	if err := unix.Pipe2(g.lifeline[:], unix.O_CLOEXEC); err != nil {
		return nil, fmt.Errorf("pipe: %w", err)
	}
	// Pdeathsig covers the moment until the lifeline is armed.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		g.release()
		return nil, err
	}
	g.id = cmd.Process.Pid
	if err := g.arm(); err != nil {
		g.kill()
		_ = cmd.Wait() // reports the kill
		return nil, fmt.Errorf("tie the rank to its launcher: %w", err)
	}
	return g, nil
}

// arm has the kernel kill the group when this process dies, even by SIGKILL.
// Closing one end of a pipe raises the I/O signal of the other. Only this
// process holds the ends, and both have SIGKILL to the group as that signal.
func (g *group) arm() error {
	for _, fd := range g.lifeline {
		_, errOwner := unix.FcntlInt(uintptr(fd), unix.F_SETOWN, -g.id)
		_, errSignal := unix.FcntlInt(uintptr(fd), unix.F_SETSIG, int(unix.SIGKILL))
		_, errAsync := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_ASYNC)
		if err := errors.Join(errOwner, errSignal, errAsync); err != nil {
			return err
		}
	}
	return nil
}

// signal sends sig, or nothing if it is 0, and notices when no process is left.
func (g *group) signal(sig syscall.Signal) {
	if !g.gone && unix.Kill(-g.id, sig) != nil {
		g.release()
	}
}

func (g *group) kill() {
	g.signal(syscall.SIGKILL)
	g.release()
}

func (g *group) release() {
	if !g.gone {
		g.gone = true
		unix.Close(g.lifeline[0])
		unix.Close(g.lifeline[1])
	}
}
