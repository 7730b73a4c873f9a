package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

// puppetMain is a rank that makes the calls which its input names, one on each line.
func puppetMain() {
	ctx := context.Background()
	c, err := joinPuppet(ctx)
	if err != nil {
		log.Fatal(err)
	}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		verb, argument, _ := strings.Cut(input.Text(), " ")
		n, _ := strconv.Atoi(argument)
		b := comm.Slice(make([]float32, max(n, 1)))
		switch verb {
		case "sum":
			err = c.AllReduce(ctx, b, b, comm.Sum)
		case "loop":
			for ; err == nil; time.Sleep(time.Millisecond) {
				err = c.AllReduce(ctx, b, b, comm.Sum)
			}
		case "barrier":
			err = c.Barrier(ctx)
		case "recv":
			err = c.Recv(ctx, b.Range(0, 1), n)
		case "split":
			c, err = c.Split(ctx, c.Rank()%2, 0)
		case "shrink":
			c, err = c.Shrink(ctx)
		case "close":
			err = c.Close()
		}
		if err != nil {
			log.Print(err)
		}
		err = nil
	}
}

func joinPuppet(ctx context.Context) (*comm.Comm, error) {
	var id comm.ID
	if id.UnmarshalText([]byte(os.Getenv("PUPPET_ID"))) != nil {
		return comm.Init(ctx)
	}
	rank, _ := strconv.Atoi(os.Getenv("RANK"))
	size, _ := strconv.Atoi(os.Getenv("WORLD_SIZE"))
	return comm.InitRank(ctx, id, rank, size)
}

type puppet struct {
	*exec.Cmd
	input io.Writer
}

func (p puppet) pid() string { return strconv.Itoa(p.Process.Pid) }

// stage is a job of puppets that ends with its test.
type stage struct {
	*testing.T
	env   []string
	ranks []puppet
}

func newStage(t *testing.T, size int, env ...string) *stage {
	t.Parallel()
	return &stage{T: t, env: append([]string{
		"GORACE=atexit_sleep_ms=0", "GOCCL_TOKEN=" + rand.Text(), fmt.Sprint("WORLD_SIZE=", size), "GOCCL_SILENCE_TIMEOUT=10m",
	}, env...)}
}

// onOneHost starts the first ranks of a job.
func onOneHost(t *testing.T, started, size int, env ...string) *stage {
	s := newStage(t, size, append(env, "GOCCL_RUN_ID=play")...)
	for range started {
		s.start(exec.CommandContext(t.Context(), "puppet"))
	}
	return s
}

func (s *stage) start(cmd *exec.Cmd) {
	cmd.Env = append(append(cmd.Environ(), s.env...), fmt.Sprint("RANK=", len(s.ranks)))
	cmd.Stderr = s.Output()
	input, err := cmd.StdinPipe()
	if err = errors.Join(err, cmd.Start()); err != nil {
		s.Fatal(err)
	}
	s.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it
	s.ranks = append(s.ranks, puppet{cmd, input})
}

// tell gives calls, parted by commas, to some ranks.
func (s *stage) tell(calls string, ranks ...int) {
	for _, rank := range ranks {
		if _, err := fmt.Fprintln(s.ranks[rank].input, strings.ReplaceAll(calls, ", ", "\n")); err != nil {
			s.Fatal(err)
		}
	}
}

func (s *stage) signal(rank int, signal syscall.Signal) {
	if err := s.ranks[rank].Process.Signal(signal); err != nil {
		s.Fatal(err)
	}
}

// asking is goccl status, run by someone who does not have the job's token.
func asking(args ...string) func() *exec.Cmd {
	return func() *exec.Cmd { return exec.Command("goccl", append([]string{"status"}, args...)...) }
}

// shows repeats a command until its output, with runs of spaces made one, has all the
// patterns. That ends in its exit status.
func (s *stage) shows(command func() *exec.Cmd, patterns ...string) string {
	s.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		cmd := command()
		cmd.Env = append(cmd.Environ(), "GORACE=atexit_sleep_ms=0")
		out, _ := cmd.CombinedOutput()
		text := fmt.Sprintf("%sexit %d", regexp.MustCompile(` +`).ReplaceAll(out, []byte(" ")), cmd.ProcessState.ExitCode())
		missing := ""
		for _, pattern := range patterns {
			if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
				missing = pattern
			}
		}
		if missing == "" {
			return string(out)
		}
		if time.Now().After(deadline) {
			s.Fatalf("%v does not show %q:\n%s", cmd, missing, text)
		}
	}
}
