package comm_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

const (
	childVariable = "GOCCL_TEST_CHILD"
	// wrapperVariable names a command, such as compute-sanitizer, that child processes run under.
	wrapperVariable = "GOCCL_TEST_WRAPPER"
	jobLimit        = 40 * time.Second
)

type settings = map[string]string

// job is a scenario, and the ranks that play it.
type job struct {
	Scenario string
	Ranks    int
	Device   bool
	Env      settings
	RankEnv  map[int]settings
	// Want is the transports that rank 0 must have used, if not empty.
	Want string
	Seed uint64
	ID   comm.ID
}

func (j job) String() string {
	return fmt.Sprintf("%s, %d ranks, seed %d, %v %v", j.Scenario, j.Ranks, j.Seed, j.Env, j.RankEnv)
}

// rank is one player of a job.
type rank struct {
	*comm.Comm
	job
	ctx context.Context
}

// scenarios can be played in a child process, which finds them by name.
var scenarios = map[string]func(*rank) error{}

func scenario(name string, play func(*rank) error) string {
	scenarios[name] = play
	return name
}

// share is one process's part: every Processes-th rank of each job in turn.
type share struct {
	Jobs               []job
	Process, Processes int
}

func TestMain(m *testing.M) {
	text := os.Getenv(childVariable)
	if text == "" {
		os.Exit(m.Run())
	}
	var s share
	err := json.Unmarshal([]byte(text), &s)
	if err == nil && s.Jobs[0].Device {
		_, err = cudatest.Setup()
	}
	if err == nil {
		err = s.play()
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func (s share) play() error {
	for _, j := range s.Jobs {
		failures := make([]error, j.Ranks)
		var ranks sync.WaitGroup
		for r := s.Process; r < j.Ranks; r += s.Processes {
			ranks.Go(func() {
				if err := j.play(r); err != nil {
					failures[r] = fmt.Errorf("rank %d: %w", r, err)
				}
			})
		}
		ranks.Wait()
		if err := errors.Join(failures...); err != nil {
			return fmt.Errorf("%v:\n%w", j, err)
		}
	}
	return nil
}

func (j job) play(number int) error {
	ctx, cancel := context.WithTimeout(context.Background(), jobLimit)
	defer cancel()
	env := settings{}
	maps.Copy(env, j.Env)
	maps.Copy(env, j.RankEnv[number])
	option, err := comm.WithSettings(env)
	if err != nil {
		return err
	}
	c, err := comm.InitRank(ctx, j.ID, number, j.Ranks, option)
	if err != nil {
		return err
	}
	r := &rank{c, j, ctx}
	if err = scenarios[j.Scenario](r); err == nil && number == 0 && j.Want != "" {
		err = r.checkTransports()
	}
	return errors.Join(err, c.Close())
}

func (r *rank) checkTransports() error {
	b := comm.Slice([]int8{})
	if r.Device {
		b = comm.Device(uintptr(0), 0, comm.TypeInt8)
	}
	route, err := r.Explain(comm.AllReduce(b, b, comm.Sum))
	if got := strings.Join(route.Transports, ","); err == nil && got != r.Want {
		err = fmt.Errorf("used %s, want %s", got, r.Want)
	}
	return err
}

func prepare(t *testing.T, jobs []job) {
	t.Helper()
	for i := range jobs {
		if jobs[i].Device {
			cudatest.Require(t)
		}
		id, err := comm.NewID()
		if err != nil {
			t.Fatal(err)
		}
		jobs[i].ID, jobs[i].Seed = id, jobs[i].Seed+uint64(i)
	}
}

// asGoroutines plays jobs in this process.
func asGoroutines(t *testing.T, jobs ...job) {
	t.Helper()
	prepare(t, jobs)
	if err := (share{jobs, 0, 1}).play(); err != nil {
		t.Fatal(err)
	}
}

// child is a process that plays a share.
type child struct {
	*exec.Cmd
	output bytes.Buffer
}

func startChildren(t *testing.T, processes int, env []string, jobs ...job) []*child {
	t.Helper()
	prepare(t, jobs)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var children []*child
	for process := range processes {
		text, err := json.Marshal(share{jobs, process, processes})
		if err != nil {
			t.Fatal(err)
		}
		command := append(strings.Fields(os.Getenv(wrapperVariable)), self)
		c := &child{Cmd: exec.CommandContext(t.Context(), command[0], command[1:]...)}
		c.Env = append(append(os.Environ(), env...), childVariable+"="+string(text), "GORACE=atexit_sleep_ms=0")
		if jobs[len(jobs)-1].Ranks > processes { // some share a process and a GPU
			c.Env = append(c.Env, "CUDA_DEVICE_MAX_CONNECTIONS=16")
		}
		c.Stdout, c.Stderr = &c.output, &c.output
		if err := c.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = c.Wait() }) // the test's context has killed it
		children = append(children, c)
	}
	return children
}

func (c *child) succeeds(t *testing.T) {
	t.Helper()
	if err := c.Wait(); err != nil {
		t.Errorf("%v\n%s", err, &c.output)
	}
}

// asProcesses plays jobs in child processes that have more environment.
func asProcesses(t *testing.T, processes int, env []string, jobs ...job) {
	t.Helper()
	for _, c := range startChildren(t, processes, env, jobs...) {
		c.succeeds(t)
	}
}
