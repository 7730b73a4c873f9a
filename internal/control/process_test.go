package control

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/config"
)

const childVariable = "CONTROL_TEST_RANK"

// childSpec tells a copy of the test binary which rank to be.
type childSpec struct {
	Rank, Size int
	Secret     string
	Address    string
	Silence    time.Duration
	Hide       string // an interface not to advertise
	Brief      bool   // leave after one Gather, rather than when stdin closes
}

// runChild joins, and reports what happens on stdout.
func runChild(encoded string) {
	var spec childSpec
	if err := json.Unmarshal([]byte(encoded), &spec); err != nil {
		panic(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	settings, err := config.Parse(func(name string) (string, bool) {
		if name != "NCCL_SOCKET_IFNAME" || spec.Hide == "" {
			return "", false
		}
		return "^" + spec.Hide, true
	})
	if err != nil {
		panic(err)
	}
	p, err := Join(ctx, Config{
		Rank: spec.Rank, Size: spec.Size, Secret: []byte(spec.Secret), Address: spec.Address, Silence: spec.Silence,
		Interfaces: settings.Interfaces,
		Answer:     func(q []byte) []byte { return fmt.Appendf(nil, "%s %d", q, spec.Rank) },
		Failed:     func(c Cause) { fmt.Println("failed", c) },
	})
	if err != nil {
		fmt.Println("error", err)
		return
	}
	defer p.Close(0)
	if spec.Brief {
		_, err := p.Gather(ctx, "barrier", nil)
		fmt.Println("rank", spec.Rank, p.Addrs(), err)
		return
	}
	fmt.Println("joined")
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func (s childSpec) variable() string {
	encoded, _ := json.Marshal(s)
	return childVariable + "=" + string(encoded)
}

// child is a rank in a process of its own.
type child struct {
	t     *testing.T
	cmd   *exec.Cmd
	lines chan string
}

func (j *job) spawn(t *testing.T, rank int) *child {
	spec := childSpec{Rank: rank, Size: j.base.Size, Secret: string(j.base.Secret), Silence: j.base.Silence}
	c := &child{t: t, cmd: exec.CommandContext(t.Context(), os.Args[0]), lines: make(chan string, 8)}
	c.cmd.Env, c.cmd.Stderr = append(os.Environ(), spec.variable()), os.Stderr
	_, err := c.cmd.StdinPipe()
	must(t, err)
	stdout, err := c.cmd.StdoutPipe()
	must(t, err, c.cmd.Start())
	go func() {
		for s := bufio.NewScanner(stdout); s.Scan(); {
			c.lines <- s.Text()
		}
	}()
	t.Cleanup(func() { _ = c.cmd.Wait() }) // the test's context has killed it
	return c
}

// startWithChild starts a job whose given rank is another process.
func (j *job) startWithChild(t *testing.T, rank int) *child {
	c := j.spawn(t, rank)
	j.mustJoin(j.ranks(rank)...)
	c.want("joined")
	return c
}

func (c *child) want(prefix string) {
	c.t.Helper()
	if line := receive(c.t, c.lines, prefix); !strings.HasPrefix(line, prefix) {
		c.t.Fatalf("the child said %q, want %q", line, prefix)
	}
}

func (c *child) signal(s syscall.Signal) { must(c.t, c.cmd.Process.Signal(s)) }

// freeze returns once the child has stopped.
func (c *child) freeze() {
	c.signal(syscall.SIGSTOP)
	_, err := syscall.Wait4(c.cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
	must(c.t, err)
}

func TestKilledRankFailsEverySurvivor(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		size, victim int
		leavers      []int
	}{
		{size: 2, victim: 0},
		{size: 24, victim: 0},
		{size: 24, victim: 13},
		{size: 12, victim: 5, leavers: []int{3, 4, 6, 7}},
		{size: 6, victim: 3, leavers: []int{1, 2, 4, 5}},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Parallel()
			j := newJob(t, c.size)
			victim := j.startWithChild(t, c.victim)
			j.close(c.leavers...)
			victim.signal(syscall.SIGKILL)
			start := time.Now()
			survivors := j.ranks(append(c.leavers, c.victim)...)
			j.wantFailed(Lost, c.victim, survivors...)
			t.Log("all heard after", time.Since(start))
			_, err := j.planes[survivors[0]].Ask(testContext(t), c.victim, nil)
			wantCause(t, err, Lost, c.victim)
		})
	}
}

func TestLossDuringJoin(t *testing.T) {
	t.Parallel()
	for _, victim := range []int{0, 2} {
		for _, s := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
			t.Run(fmt.Sprint("rank ", victim, " ", s), func(t *testing.T) {
				t.Parallel()
				j := newJob(t, 4)
				awaitAbsent := j.watchArrivals()
				c := j.spawn(t, victim)
				wait := j.joinLater(testContext(t), j.ranks(victim, 3)...)
				awaitAbsent("rank 3")
				c.signal(s)
				for _, err := range wait() {
					wantCause(t, err, Lost, victim)
				}
			})
		}
	}
}

func TestPauseIsSurvivedAndRoutedRound(t *testing.T) {
	t.Parallel()
	j := newJob(t, 6)
	c := j.startWithChild(t, 2)
	ctx := testContext(t)
	c.freeze()
	pause := time.After(3 * time.Second)
	// Rank 2 is the relay from 0 to 4. On waking it passes on the letters a second time.
	must(t, j.planes[0].Send(ctx, 4, "t", []byte("a")), j.planes[0].Send(ctx, 4, "t", []byte("b")))
	j.close(1, 3)
	<-pause
	c.signal(syscall.SIGCONT)
	if got, err := j.planes[5].Ask(ctx, 2, []byte("awake")); string(got) != "awake 2" {
		t.Fatalf("got %q, %v", got, err)
	}
	j.wantHealthy()
	must(t, j.planes[0].Send(ctx, 4, "t", []byte("c")))
	for _, want := range []string{"a", "b", "c"} {
		if got, err := j.planes[4].Recv(ctx, 0, "t"); string(got) != want {
			t.Fatalf("got %q, %v, want %q", got, err, want)
		}
	}
	if len(c.lines) > 0 {
		t.Fatal(<-c.lines)
	}
}

func TestFrozenRankIsLostAndBlamesNobodyElse(t *testing.T) {
	t.Parallel()
	for _, othersExit := range []bool{false, true} {
		t.Run(fmt.Sprint("others exit: ", othersExit), func(t *testing.T) {
			t.Parallel()
			j := newJob(t, 7)
			j.base.Silence = 1500 * time.Millisecond
			c := j.startWithChild(t, 0)
			c.freeze()
			_, err := j.planes[3].Ask(testContext(t), 0, nil)
			wantCause(t, err, Lost, 0)
			j.wantFailed(Lost, 0, j.ranks(0)...)
			if othersExit {
				j.close(j.ranks()...)
			}
			c.signal(syscall.SIGCONT)
			c.want("failed rank 0: lost")
		})
	}
}

// A scheduler suspends a whole job, and later resumes it. A loss soon after is not put down to that.
func TestSuspendedJobGoesOn(t *testing.T) {
	t.Parallel()
	j := newJob(t, 2)
	j.base.Silence = time.Second
	children := []*child{j.spawn(t, 0), j.spawn(t, 1)}
	for _, c := range children {
		c.want("joined")
	}
	for _, c := range children {
		c.freeze()
	}
	time.Sleep(1500 * time.Millisecond)
	for _, c := range children {
		c.signal(syscall.SIGCONT)
	}
	time.Sleep(700 * time.Millisecond) // the pause is still recent
	children[1].signal(syscall.SIGKILL)
	children[0].want("failed rank 1: lost: its connection broke")
}

func TestJobClosesWhileARankIsPaused(t *testing.T) {
	t.Parallel()
	j := newJob(t, 7)
	c := j.startWithChild(t, 3)
	c.freeze()
	pause := time.After(3 * time.Second)
	j.close(j.ranks()...)
	<-pause
	c.signal(syscall.SIGCONT)
	j.wantHealthy()
	if len(c.lines) > 0 {
		t.Fatal(<-c.lines)
	}
}
