//go:build slow

package comm_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/planner"
)

// peakGrowth returns by how much the process's resident memory has risen at most during f.
// That counts stacks, garbage and the peers' inboxes too.
func peakGrowth(f func() error) (int, error) {
	peak := func() int {
		status, _ := os.ReadFile("/proc/self/status")
		kib, _ := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
		return kib << 10
	}
	debug.FreeOSMemory()
	const resetPeak = "5"
	if err := os.WriteFile("/proc/self/clear_refs", []byte(resetPeak), 0); err != nil {
		return 0, err
	}
	before := peak()
	err := f()
	return peak() - before, err
}

var gibibyteCalls = scenario("gibibyte calls", func(r *rank) error {
	const one, two = 0x3f80, 0x4000
	bits := slices.Repeat([]uint16{one}, 1<<29)
	whole := comm.BFloat16(bits)
	own := whole.Range(r.Rank()*len(bits)/2, (r.Rank()+1)*len(bits)/2)
	transfer := []comm.Call{comm.Send(whole, 1), comm.Recv(whole, 0)}[r.Rank()]
	grown, err := peakGrowth(func() error {
		return r.oneByOne(comm.AllReduce(whole, whole, comm.Sum), comm.Broadcast(whole, 1),
			comm.ReduceScatter(own, whole, comm.Avg), comm.AllGather(whole, own), transfer)
	})
	if fmt.Printf("%.1f MiB", float64(grown)/(1<<20)); grown > planner.ScratchBytes || slices.Min(bits) != two || slices.Max(bits) != two {
		err = errors.Join(err, errors.New("that is too much, or the result is wrong"))
	}
	return err
})

func TestScratchOfAGibibyteMessage(t *testing.T) {
	for _, j := range over(transports[1:], gibibyteCalls, false, 2, nil) {
		for _, c := range startChildren(t, 2, nil, j) {
			c.succeeds(t)
			t.Logf("%v: %s", j.Env, &c.output)
		}
	}
}

func TestDeviceScratchOfAGibibyteMessage(t *testing.T) {
	onEmulator(t)
	t.Setenv("GOCCL_TRANSPORT", "shm")
	scratch := sweep(t, 2, 1<<30, true)
	if t.Logf("%+v", scratch); scratch.sharedBytes <= 0 || max(scratch.sharedBytes, scratch.deviceBytes) > planner.ScratchBytes {
		t.Error("that is out of bounds")
	}
}

// crowd is a job in this process, whose ranks queue for the cores.
type crowd struct {
	*testing.T
	comms []*comm.Comm
}

func newCrowd(t *testing.T, ranks int) crowd {
	t.Setenv("GOCCL_SILENCE_TIMEOUT", "10m")
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	comms, err := comm.InitAll(ctx, ranks)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { together(t, comms, (*comm.Comm).Close) })
	return crowd{t, comms}
}

// wantBounded has all ranks make a call, and takes what the process gains to be so many ranks' scratch.
func (c crowd) wantBounded(holders int, call func(*comm.Comm) error) {
	heap := heapBytes()
	together(c.T, c.comms, call)
	// The links of one process lie on the heap, which counts them whole, touched or not.
	kept := heapBytes() - heap
	if c.Logf("a rank of %d keeps %.1f MiB", len(c.comms), float64(kept/holders)/(1<<20)); kept <= 0 || kept/holders > planner.ScratchBytes {
		c.Error("that is out of bounds")
	}
	if links, err := c.comms[0].Traffic(c.Context(), false); len(links) < len(c.comms)-1 {
		c.Errorf("rank 0 has %d links: %v", len(links), err)
	}
}

// The job makes 130,816 links. GOCCL_TEST_RANKS gives it another size.
func TestScratchOfAnAllToAllAmong512Ranks(t *testing.T) {
	ranks, err := strconv.Atoi(cmp.Or(os.Getenv("GOCCL_TEST_RANKS"), "512"))
	var machine unix.Sysinfo_t
	if err = errors.Join(err, unix.Sysinfo(&machine)); err != nil {
		t.Fatal(err)
	}
	if need := uint64(ranks) * 24 << 20; machine.Totalram*uint64(machine.Unit) < need {
		t.Skipf("needs a machine with %d GiB", need>>30)
	}
	exchange := func(c *comm.Comm) error {
		dst, src := make([]int32, ranks), make([]int32, ranks)
		for peer := range src {
			src[peer] = int32(c.Rank()*ranks + peer)
		}
		err := c.AllToAll(t.Context(), comm.Slice(dst), comm.Slice(src))
		for peer := 0; peer < ranks && err == nil; peer++ {
			if dst[peer] != int32(peer*ranks+c.Rank()) {
				err = fmt.Errorf("rank %d has %d from rank %d", c.Rank(), dst[peer], peer)
			}
		}
		return err
	}
	job := newCrowd(t, ranks)
	grown, err := peakGrowth(func() error {
		job.wantBounded(ranks, exchange)
		return nil
	})
	if t.Logf("it has had %.1f MiB resident", float64(grown/ranks)/(1<<20)); err != nil || grown/ranks > planner.ScratchBytes {
		t.Error("that is out of bounds", err)
	}
}

// Rank 0 alone makes the links that every rank has in an AllToAll and an AllToAllV.
// The other ends of those links hold as much again.
func TestScratchOfARankLinkedTo511Others(t *testing.T) {
	const ranks, part = 512, 32 << 10
	job, whole := newCrowd(t, ranks), comm.Slice(make([]byte, ranks*part))
	parts := comm.Slice(slices.Repeat([]byte{1}, ranks*part))
	together(t, job.comms, func(c *comm.Comm) error { return c.Barrier(t.Context()) })
	job.wantBounded(2, func(c *comm.Comm) error {
		err := c.Gather(t.Context(), whole, parts.Range(c.Rank()*part, (c.Rank()+1)*part), 0)
		for peer := 1; peer < ranks && c.Rank() == 0 && err == nil; peer++ {
			err = c.Send(t.Context(), whole.Range(0, 1), peer) // so short that it needs no Recv
		}
		return err
	})
}
