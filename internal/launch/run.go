package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/goccl/goccl/internal/config"
)

// maxLocalRanks keeps a mistyped count from exhausting the host.
const maxLocalRanks = 4096

// Spec describes a job of local processes.
type Spec struct {
	N    int
	Path string   // looked up in PATH if it has no slash
	Args []string // without the program's name
	Env  []string // NAME=value, added to this process's environment

	// MaxFailures ranks may fail without ending the job. Each is named on Stderr.
	MaxFailures int

	// Rank 0 reads Stdin. Unless Stdin is a file, a Read that is blocked when
	// the job ends outlives Run. Writes to Stdout and Stderr never overlap.
	// Nil means /dev/null.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// ExitError reports the first rank whose failure was not tolerated.
type ExitError struct {
	Rank   int
	Code   int            // exit status, or 128+Signal
	Signal syscall.Signal // 0 if the rank exited by itself
}

func (e *ExitError) Error() string {
	if e.Signal != 0 {
		return fmt.Sprintf("rank %d was ended by signal %d (%v)", e.Rank, int(e.Signal), e.Signal)
	}
	return fmt.Sprintf("rank %d exited with status %d", e.Rank, e.Code)
}

// Run starts s.N ranks and waits for them, passing on this process's signals.
// When more than s.MaxFailures fail it ends the others and returns an *ExitError;
// when ctx ends it ends them all and returns the cause. No rank, and no child that
// stays in a rank's process group, outlives Run or this process.
func Run(ctx context.Context, s Spec) (err error) {
	if s.N < 1 || s.N > maxLocalRanks {
		return fmt.Errorf("cannot start %d ranks: want 1 to %d", s.N, maxLocalRanks)
	}
	if s.MaxFailures < 0 || s.MaxFailures >= s.N {
		return fmt.Errorf("cannot go on after %d failures among %d ranks: want 0 to %d", s.MaxFailures, s.N, s.N-1)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	// A child's parent-death signal follows the thread that started it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	signals := catchSignals()
	defer signal.Stop(signals)
	std, err := openStreams(s)
	if err != nil {
		return err
	}
	defer func() {
		if closeErr := std.close(); err == nil {
			err = closeErr
		}
	}()

	sup := &supervisor{exits: make(chan exit, s.N), tolerated: s.MaxFailures, notices: cmp.Or(std.stderr, io.Discard)}
	env := jobEnviron(s)
	for i := range s.N {
		cmd := exec.Command(s.Path, s.Args...)
		cmd.Env = slices.Concat(env, []string{"RANK=" + strconv.Itoa(i), "LOCAL_RANK=" + strconv.Itoa(i)})
		std.attach(cmd, i)
		if err := sup.start(cmd); err != nil {
			sup.stop(fmt.Errorf("start rank %d: %w", i, err))
			break
		}
	}
	return sup.wait(ctx, signals)
}

// StartFailed reports whether err, from Run, means that the program was not
// found or could not be executed, and the status that a shell gives for that.
func StartFailed(err error) (status int, failed bool) {
	switch {
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, os.ErrNotExist):
		return 127, true
	case errors.Is(err, os.ErrPermission), errors.Is(err, syscall.ENOEXEC):
		return 126, true
	}
	return 0, false
}

// outerVariables are the prefixes of what would place a rank in the job of a
// launcher around this one. Slurm's stay, since programs read them for other
// ends; Detect prefers goccl run to Slurm.
var outerVariables = []string{
	"MASTER_ADDR=", "MASTER_PORT=", "NCCL_COMM_ID=", "GOCCL_COMM_ID=",
	"TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_", "MPI_LOCALRANKID=", "MPI_LOCALNRANKS=",
}

// jobEnviron relies on os/exec keeping the last of equal names.
func jobEnviron(s Spec) []string {
	env := slices.DeleteFunc(append(os.Environ(), s.Env...), func(entry string) bool {
		return slices.ContainsFunc(outerVariables, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	})
	return append(env,
		"WORLD_SIZE="+strconv.Itoa(s.N),
		"LOCAL_WORLD_SIZE="+strconv.Itoa(s.N),
		"GOCCL_TOKEN="+hex.EncodeToString(randomSecret()),
		config.RunIDVariable+"="+rand.Text(),
	)
}
