package planner

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/topo"
)

// MaxImagined is the most ranks in an imagined job.
const MaxImagined = 1 << 20

// Imagined is a job that need not exist: a process for each GPU of like hosts.
type Imagined struct {
	Ranks int
	// Layout is that of each host. Seat i is the machine's i-th GPU.
	Layout *Layout
	// Planner takes the network to be what the machine's NICs can carry.
	Planner *Planner
	// Sockets has only TCP between hosts. It is nil unless that differs.
	Sockets *Planner
}

// Imagine plans for device memory as a communicator with these settings would.
func Imagine(m *topo.Machine, hosts int, cfg *config.Config) (*Imagined, error) {
	seats := len(m.GPUs)
	switch {
	case seats == 0:
		return nil, errors.New("the machine has no GPU")
	case hosts < 1 || hosts > MaxImagined/seats:
		return nil, fmt.Errorf("a job has 1 to %d hosts of %d GPUs, not %d", MaxImagined/seats, seats, hosts)
	}
	l, _, err := NewLayout(Overlay(m), RulesOf(cfg), hosts > 1)
	if err == nil {
		err = l.Search()
	}
	if err != nil {
		return nil, err
	}
	members, gpus := slices.Repeat([]Member{MemberOf(cfg)}, hosts*seats), make([]GPU, hosts*seats)
	for rank := range members {
		host := uint64(rank / seats)
		members[rank].Machine, members[rank].Host, members[rank].Process = host, host, uint64(rank)
		gpus[rank] = GPU{ResidentBlocks: int32(ownLanes), MaxBlocks: int32(cfg.MaxCTAs)}
		binary.LittleEndian.PutUint64(gpus[rank].UUID[:], uint64(rank))
	}
	j, err := NewJob(members)
	if err != nil {
		return nil, err
	}
	wiring := slices.Repeat(Wiring{l}, hosts)
	job := &Imagined{Ranks: j.Size(), Layout: l, Planner: ForDevice(j, gpus, wiring)}
	if hosts > 1 && slices.ContainsFunc(m.NICs, func(n *topo.NIC) bool { return n.RDMA }) {
		ideal := *j
		ideal.rdma = true
		job.Planner, job.Sockets = ForDevice(&ideal, gpus, wiring), job.Planner
	}
	return job, nil
}

// Overlay returns the views of ranks that play a machine's GPUs, in order.
func Overlay(m *topo.Machine) []View {
	xml := string(m.XML())
	views := make([]View, len(m.GPUs))
	for i, g := range m.GPUs {
		views[i] = View{xml, Seat{g.BusID, g.NUMA().Number}}
	}
	return views
}

// LargeBytes is the size at which bus bandwidth is quoted.
const LargeBytes = 8 << 30

// BusGBps converts the time of an AllReduce to bus bandwidth, as nccl-tests does.
func (i *Imagined) BusGBps(bytes int, seconds float64) float64 {
	return float64(bytes) / seconds / gb * 2 * float64(i.Ranks-1) / float64(i.Ranks)
}
