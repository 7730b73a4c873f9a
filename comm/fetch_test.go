package comm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

const (
	noFetch     = "GOCCL_SHM_FETCH_DISABLE"
	fetchedPart = 1<<20 + 3
)

// scatterPrivate has rank 0 hand out parts of a slice, and checks them.
func (r *rank) scatterPrivate(ctx context.Context, src []byte, round byte) error {
	part := func(rank int) []byte { return bytes.Repeat([]byte{round, byte(rank), 1}, fetchedPart)[:fetchedPart] }
	for rank := 0; r.Rank() == 0 && rank < r.Size(); rank++ {
		copy(src[rank*fetchedPart:], part(rank))
	}
	dst := make([]byte, fetchedPart)
	err := r.Scatter(ctx, comm.Slice(dst), comm.Slice(src), 0)
	if clear(src); err == nil && !bytes.Equal(dst, part(r.Rank())) {
		return fmt.Errorf("round %d has wrong data, and no error", round)
	}
	return err
}

var fetchedScatter = scenario("fetched scatter", func(r *rank) error {
	pid := []int{os.Getpid()}
	if err := r.Broadcast(r.ctx, comm.Slice(pid), 0); err != nil {
		return err
	}
	memory, refusal := os.Open(fmt.Sprintf("/proc/%d/mem", pid[0])) // it takes the same privilege
	_ = memory.Close()
	copied := []uint64{0}
	if r.Rank() != 0 && (refusal != nil || r.RankEnv[0][noFetch] != "" || r.RankEnv[r.Rank()][noFetch] != "") {
		copied[0] = fetchedPart
	}
	err := r.AllReduce(r.ctx, comm.Slice(copied), comm.Slice(copied), comm.Sum)
	before := linkTotals(r.Counters())
	err = errors.Join(err, r.scatterPrivate(r.ctx, make([]byte, r.Size()*fetchedPart), 7))
	if written := linkTotals(r.Counters()).written - before.written; err == nil && r.Rank() == 0 && written != copied[0] {
		return fmt.Errorf("the root has written %d bytes for its peers, want %d", written, copied[0])
	}
	return err
})

func TestPeersFetchFromASliceWhereBothAllowIt(t *testing.T) {
	var jobs []job
	for _, objectors := range []map[int]settings{nil, {0: {noFetch: "1"}}, {2: {noFetch: "1"}}} {
		jobs = append(jobs, job{Scenario: fetchedScatter, Ranks: 3, Env: settings{"GOCCL_TRANSPORT": "shm"}, RankEnv: objectors})
	}
	asProcesses(t, 3, nil, jobs...)
}

// A relayed Broadcast passes on what it fetches, into messages and into lent buffers.
var longCopies = scenario("long copies", func(r *rank) error {
	const count = fetchedPart/4 + 1
	return r.with(8*count*r.Size(), func(w *workspace) error {
		for i, name := range []string{"Broadcast", "Broadcast", "AllToAll", "AllToAllV"} {
			b := r.bind(evenSample(name, r.Size(), 1, count, 0), w.pick(i%2 == 1 && r.Rank() == 0), 0)
			if err := r.verify(func() error { return r.method(&b) }, b); err != nil {
				return err
			}
		}
		return nil
	})
})

func TestLongCopiesAreFetchedRightly(t *testing.T) {
	var jobs []job
	for _, algorithm := range []string{"OneShot", "TwoShot"} {
		jobs = append(jobs, job{Scenario: longCopies, Ranks: 4, Env: settings{"GOCCL_TRANSPORT": "shm", "NCCL_ALGO": algorithm}})
	}
	asProcesses(t, 4, []string{comm.ManyCores + "=1"}, jobs...)
}

// The root's context ends, and it clears its slice. Or it dies.
var abandonedFetch = scenario("abandoned fetch", func(r *rank) error {
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	src := make([]byte, r.Size()*fetchedPart)
	err := r.scatterPrivate(ctx, src, 0)
	if r.Rank() == 0 && r.Env[victimKey] == "" {
		time.AfterFunc(soon, cancel)
	} else if r.Rank() == 0 {
		time.AfterFunc(soon, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) })
	}
	for round := byte(1); err == nil; round++ {
		err = r.scatterPrivate(ctx, src, round)
	}
	return blames(err, 0)
})

func TestRootFailsWhileItsPeersFetch(t *testing.T) {
	j := job{Scenario: abandonedFetch, Ranks: 3, Env: settings{"GOCCL_TRANSPORT": "shm"}}
	asProcesses(t, 3, nil, j, j, j, j)
	j.Env[victimKey] = "0"
	for _, c := range startChildren(t, 3, nil, j)[1:] {
		c.succeeds(t)
	}
}
