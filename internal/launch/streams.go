package launch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// drainTime bounds the wait for output once the job is over. Only a process
// that left its rank's group can hold a pipe open that long.
const drainTime = 2 * time.Second

// streams turns a Spec's reader and writers into files that all ranks share.
// With files, exec.Cmd.Wait returns when the rank exits, not when the last of
// its children closes a pipe.
type streams struct {
	stdin          io.Reader
	stdout, stderr io.Writer

	rankEnds []*os.File // of the pipes made here
	outputs  []*os.File // our ends of the output pipes
	copies   errgroup.Group
	writing  sync.Mutex // Stdout and Stderr may be one writer
}

func openStreams(s Spec) (*streams, error) {
	std := &streams{}
	var errIn, errOut, errErr error
	std.stdin, errIn = std.input(s.Stdin)
	std.stdout, errOut = std.output(s.Stdout)
	std.stderr, errErr = std.output(s.Stderr)
	if err := errors.Join(errIn, errOut, errErr); err != nil {
		return nil, errors.Join(err, std.close())
	}
	return std, nil
}

func (std *streams) input(from io.Reader) (io.Reader, error) {
	if _, isFile := from.(*os.File); isFile || from == nil {
		return from, nil
	}
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	std.rankEnds = append(std.rankEnds, r)
	go func() {
		defer w.Close()
		_, _ = io.Copy(w, from) // rank 0 need not read it all
	}()
	return r, nil
}

func (std *streams) output(to io.Writer) (io.Writer, error) {
	if _, isFile := to.(*os.File); isFile || to == nil {
		return to, nil
	}
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	std.rankEnds, std.outputs = append(std.rankEnds, w), append(std.outputs, r)
	std.copies.Go(func() error {
		defer r.Close()
		if _, err := io.Copy(lockedWriter{&std.writing, to}, r); err != nil {
			return fmt.Errorf("copy the ranks' output: %w", err)
		}
		return nil
	})
	return w, nil
}

func (std *streams) attach(cmd *exec.Cmd, rank int) {
	cmd.Stdout, cmd.Stderr = std.stdout, std.stderr
	if rank == 0 {
		cmd.Stdin = std.stdin
	}
}

// close waits until the output has been copied.
func (std *streams) close() error {
	for _, f := range std.rankEnds {
		f.Close()
	}
	for _, f := range std.outputs {
		_ = f.SetReadDeadline(time.Now().Add(drainTime)) // fails if the copy is already over
	}
	return std.copies.Wait()
}

type lockedWriter struct {
	mu *sync.Mutex
	w  io.Writer
}

func (l lockedWriter) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(p)
}
