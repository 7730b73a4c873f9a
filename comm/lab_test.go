package comm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/netlab"
)

// launchedArgument makes the test binary a user's program, which learns its place from
// the environment alone. The next argument names what it does after Init.
const launchedArgument = "launched-rank"

var programs = map[string]func(context.Context, *comm.Comm) error{
	"sum": func(ctx context.Context, c *comm.Comm) error {
		return errors.Join(checkedSum(ctx, c, 3), checkedSum(ctx, c, 300_001))
	},
	"large": func(ctx context.Context, c *comm.Comm) error { return checkedSum(ctx, c, largeBytes/4) },
	"large bfloat16": func(ctx context.Context, c *comm.Comm) error {
		const one, four = 0x3f80, 0x4080
		bits := slices.Repeat([]uint16{one}, largeBytes/2)
		err := c.AllReduce(ctx, comm.BFloat16(bits), comm.BFloat16(bits), comm.Sum)
		if err == nil && (slices.Min(bits) != four || slices.Max(bits) != four) {
			err = errors.New("four ones do not make four")
		}
		return err
	},
	"for ever": func(ctx context.Context, c *comm.Comm) error {
		err := checkedSum(ctx, c, 1000)
		fmt.Println("running")
		for ; err == nil; time.Sleep(10 * time.Millisecond) {
			err = checkedSum(ctx, c, 1000)
		}
		if lost, ok := errors.AsType[*comm.RankError](err); ok {
			return fmt.Errorf("blames rank %d: %w", lost.Rank, err)
		}
		return err
	},
}

const largeBytes = 32 << 20

func init() {
	if len(os.Args) != 3 || os.Args[1] != launchedArgument {
		return
	}
	if err := runLaunched(programs[os.Args[2]]); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runLaunched(program func(context.Context, *comm.Comm) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), jobLimit)
	defer cancel()
	c, err := comm.Init(ctx)
	if err != nil {
		return err
	}
	if err = errors.Join(program(ctx, c), c.Close()); err == nil {
		host, _ := os.Hostname()
		fmt.Printf("rank %d of %d is right on %s\n", c.Rank(), c.Size(), host)
	}
	return err
}

func launched(t *testing.T, program string) []string {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	return []string{self, launchedArgument, program}
}

// lab is a cluster of namespaces that ends with its test.
type lab struct {
	*netlab.Lab
	t   *testing.T
	ctx context.Context
}

func newLab(t *testing.T, hosts int) *lab {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*jobLimit)
	t.Cleanup(cancel)
	l, err := netlab.New(ctx, hosts)
	if errors.Is(err, netlab.ErrUnavailable) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := l.Close(); err != nil {
			t.Error(err)
		}
	})
	return &lab{l, t, ctx}
}

// on runs a script on each of the hosts, with $n one above the host's number.
func (l *lab) on(script string, hosts ...*netlab.Host) {
	l.t.Helper()
	for _, h := range hosts {
		if _, err := h.Run(l.ctx, fmt.Sprintf("n=%d\n%s", slices.Index(l.Hosts, h)+1, script)); err != nil {
			l.t.Fatalf("%s: %v", script, err)
		}
	}
}

// process is a command in a lab, with what it has printed.
type process struct {
	cmd *exec.Cmd
	t   *testing.T

	mu     sync.Mutex
	output bytes.Buffer
}

func (p *process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

func (p *process) String() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// start takes env as a shell does.
func (l *lab) start(h *netlab.Host, env string, argv ...string) *process {
	l.t.Helper()
	p := &process{cmd: h.Command(l.ctx, argv...), t: l.t}
	p.cmd.Env = append(p.cmd.Env, strings.Fields("GORACE=atexit_sleep_ms=0 "+env)...)
	p.cmd.Stdout, p.cmd.Stderr = p, p
	if err := p.cmd.Start(); err != nil {
		l.t.Fatal(err)
	}
	l.t.Cleanup(func() { _ = p.cmd.Wait() }) // the test's context has killed it
	return p
}

// rendezvous is all that a job across hosts must be told.
const rendezvous = "MASTER_ADDR=host0 MASTER_PORT=29500 GOCCL_TOKEN=a-token "

// startRanks puts perHost ranks on every host. Host i also gets extra[i], if there is one.
func (l *lab) startRanks(program string, perHost int, env string, extra ...string) (ranks []*process) {
	l.t.Helper()
	size := perHost * len(l.Hosts)
	for rank := range size {
		own := fmt.Sprintf("RANK=%d WORLD_SIZE=%d %s", rank, size, env)
		if host := rank / perHost; host < len(extra) {
			own += " " + extra[host]
		}
		ranks = append(ranks, l.start(l.Hosts[rank/perHost], own, launched(l.t, program)...))
	}
	return ranks
}

func (p *process) ends(well bool, parts ...string) {
	p.t.Helper()
	err := p.cmd.Wait()
	if (err == nil) != well || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(p.String(), part) }) {
		p.t.Errorf("want success %v and %q, got %v:\n%s", well, parts, err, p)
	}
}

func (p *process) awaitOutput(text string) {
	p.t.Helper()
	for start := time.Now(); !strings.Contains(p.String(), text); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > jobLimit {
			p.t.Fatalf("no %q in:\n%s", text, p)
		}
	}
}

func allRight(ranks []*process) {
	for rank, p := range ranks {
		p.t.Helper()
		p.ends(true, fmt.Sprintf("rank %d of %d is right", rank, len(ranks)))
	}
}
