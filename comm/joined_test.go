package comm_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/kernels"
)

const hierDirect = "HierDirect"

// expected returns the result of a call that the rank has just made.
func (r *rank) expected(c call) []byte {
	if c.count == 0 || !r.mayJoin(c) {
		return c.result(r.Size())
	}
	if p, _ := r.Planned(r.Device, c.count, c.dataType, c.op); p.Name != hierDirect {
		return c.result(r.Size())
	}
	reduce := func(op comm.Op, srcs [][]byte) []byte {
		reducer, dst := kernels.NewReducer(c.dataType, op, r.Size()), make([]byte, len(srcs[0]))
		reducer.Reduce(&kernels.Pass{Dsts: [][]byte{dst}, Srcs: srcs, Count: period})
		return dst
	}
	var results [][]byte
	for _, ranks := range r.HostRanks() {
		var inputs [][]byte
		for _, rank := range ranks {
			inputs = append(inputs, c.pattern(rank))
		}
		results = append(results, reduce(c.op, inputs))
	}
	if c.op == comm.Prod {
		return c.repeat(reduce(comm.Prod, results))
	}
	return c.repeat(reduce(comm.Sum, results))
}

func (r *rank) mayJoin(c call) bool {
	return len(r.HostRanks()) > 1 && (c.dataType == comm.TypeFloat16 || c.dataType == comm.TypeBFloat16)
}

var joinsHosts = scenario("joins hosts", func(r *rank) error {
	const longest = 400_003
	own := rand.New(rand.NewPCG(r.Seed, uint64(r.Rank())))
	return r.with(roomFor(2*longest), func(w *workspace) error {
		for i, c := range reductions(0.3) {
			if !r.mayJoin(c) {
				continue
			}
			for _, c.count = range []int{3, longest} {
				if err := r.check(w, c, randomPlacement(own, i%3)); err != nil {
					return err
				}
			}
			p, _ := r.Planned(r.Device, c.count, c.dataType, c.op)
			joins := c.op != comm.Min && c.op != comm.Max && (c.op != comm.Avg || r.Size() == 8)
			if (p.Name == hierDirect) != joins {
				return fmt.Errorf("%v ran %s", c, p.Name)
			}
		}
		return errors.Join(r.keepsTheMean(w, comm.TypeFloat16, 60000), r.keepsTheMean(w, comm.TypeFloat16, 65504),
			r.keepsTheMean(w, comm.TypeBFloat16, 3e38))
	})
})

func (r *rank) keepsTheMean(w *workspace, t comm.DataType, v float64) error {
	const count = 1000
	data, b := bytes.Repeat(appendFloat(nil, t, v), count), w.ordinary.buffer(0, count, t)
	return errors.Join(w.ordinary.write(0, data), r.AllReduce(r.ctx, b, b, comm.Avg), w.ordinary.expect(fmt.Sprint("the mean of ", v), 0, data))
}

func TestHierDirectRoundsOnceInEachHost(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for _, hosts := range []string{"aaaabbbb", "abacab"} {
			j := onHosts(hosts, device, settings{"NCCL_ALGO": "Direct", "GOCCL_HIERARCHICAL": "1"})
			j.Scenario = joinsHosts
			asGoroutines(t, j)
		}
	})
}

var sendsTheBufferOnce = scenario("sends the buffer once", func(r *rank) error {
	const count, hosts = 2 << 20, 2
	return r.with(roomFor(2*count), func(w *workspace) error {
		p, traffic, err := r.moved(w, call{comm.TypeBFloat16, comm.Sum, count, r.Seed, false}, 4)
		if err != nil {
			return err
		}
		sent := []uint64{0}
		for peer, v := range traffic {
			if r.host(peer) != r.host(r.Rank()) {
				sent[0] += v.written
			}
		}
		// Which of a host's ranks send depends on the machine.
		if err = r.AllReduce(r.ctx, comm.Slice(sent), comm.Slice(sent), comm.Sum); err == nil && sent[0] != hosts*2*count {
			err = fmt.Errorf("%s sent %d bytes between the hosts, want %d", p.Name, sent[0], hosts*2*count)
		}
		return err
	})
})

func TestTwoHostsExchangeNarrowFloatsOnce(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		// Pretended hosts share no wire, so a flat plan can be as cheap.
		j := onHosts("aaaabbbb", device, settings{"NCCL_ALGO": "Direct", "GOCCL_HIERARCHICAL": "1"})
		j.Scenario = sendsTheBufferOnce
		asGoroutines(t, j)
	})
}
