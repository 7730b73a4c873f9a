package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

const (
	reportTime = time.Second           // from a failure to SIGTERM: the others say what they saw
	termTime   = 3 * time.Second       // from SIGTERM to SIGKILL
	pollTime   = 20 * time.Millisecond // between looks at children that outlive their rank
)

// A supervisor watches the ranks of a job. Run's goroutine owns it.
type supervisor struct {
	groups  []*group  // by rank
	exits   chan exit // has room for every rank
	running int       // ranks not yet reaped
	err     error     // the first cause

	tolerated int // further failures that the job outlives
	notices   io.Writer

	termAt, killAt <-chan time.Time // nil until scheduled
	interrupted    bool
}

type exit struct {
	rank int
	err  error
}

// catchSignals leaves alone a signal that is ignored, as under nohup.
func catchSignals() chan os.Signal {
	signals := make(chan os.Signal, 16)
	for _, sig := range []syscall.Signal{
		syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGWINCH, syscall.SIGTSTP, syscall.SIGCONT,
	} {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	return signals
}

func (s *supervisor) start(cmd *exec.Cmd) error {
	g, err := startGroup(cmd)
	if err != nil {
		return err
	}
	rank := len(s.groups)
	s.groups = append(s.groups, g)
	s.running++
	go func() { s.exits <- exit{rank, exitError(rank, cmd.Wait())} }()
	return nil
}

func exitError(rank int, err error) error {
	if err == nil {
		return nil
	}
	failed, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return fmt.Errorf("wait for rank %d: %w", rank, err)
	}
	if status := failed.Sys().(syscall.WaitStatus); status.Signaled() {
		return &ExitError{Rank: rank, Code: 128 + int(status.Signal()), Signal: status.Signal()}
	}
	return &ExitError{Rank: rank, Code: failed.ExitCode()}
}

// wait returns the first cause once every rank and its children are gone.
func (s *supervisor) wait(ctx context.Context, signals <-chan os.Signal) error {
	done := ctx.Done()
	for {
		var poll <-chan time.Time
		if s.childrenLinger() {
			poll = time.After(pollTime)
		} else if s.running == 0 {
			return s.err
		}
		select {
		case e := <-s.exits:
			s.exited(e)
		case sig := <-signals:
			s.forward(sig.(syscall.Signal))
		case <-done:
			done = nil
			s.stop(context.Cause(ctx))
		case <-s.termAt:
			s.stop(nil)
		case <-s.killAt:
			s.kill()
		case <-poll:
		}
	}
}

func (s *supervisor) childrenLinger() bool {
	linger := false
	for _, g := range s.groups {
		if g.reaped {
			g.signal(0)
			linger = linger || !g.gone
		}
	}
	return linger
}

func (s *supervisor) exited(e exit) {
	s.groups[e.rank].reaped = true
	s.running--
	if e.err != nil && s.err == nil && s.tolerated > 0 {
		fmt.Fprintf(s.notices, "goccl: %v; the job goes on\n", e.err)
		s.tolerated, e.err = s.tolerated-1, nil
	}
	if s.err == nil {
		s.err = e.err
	}
	// After the last rank, the pause lets a child such as tee finish its output.
	if s.termAt == nil && (e.err != nil || s.running == 0) {
		s.termAt = time.After(reportTime)
	}
}

// stop asks every process to end, and schedules the kill.
func (s *supervisor) stop(cause error) {
	if s.err == nil {
		s.err = cause
	}
	if s.killAt == nil {
		s.killAt = time.After(termTime)
		s.signal(syscall.SIGTERM)
		s.signal(syscall.SIGCONT) // a stopped process handles nothing
	}
}

func (s *supervisor) forward(sig syscall.Signal) {
	switch {
	case sig == syscall.SIGINT && s.interrupted:
		s.kill()
	case sig == syscall.SIGTSTP:
		// The kernel discards SIGTSTP for a group with no parent in its session.
		s.signal(syscall.SIGSTOP)
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) // a process may always signal itself
	default:
		s.interrupted = s.interrupted || sig == syscall.SIGINT
		s.signal(sig)
	}
}

func (s *supervisor) signal(sig syscall.Signal) {
	for _, g := range s.groups {
		g.signal(sig)
	}
}

func (s *supervisor) kill() {
	for _, g := range s.groups {
		g.kill()
	}
}
