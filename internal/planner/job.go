// Package planner chooses how a call runs. It works only from facts that every
// rank has, so all ranks choose alike without talking.
package planner

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/config"
)

// Member is what a rank tells the others when it joins. Identities are hashes.
type Member struct {
	// Machine is the running kernel. Host is where shared memory is worth
	// trying: a part of a machine, or whatever NCCL_HOSTID says.
	Machine, Host, Process uint64
	Nonce                  uint64 // tells apart the jobs of one process
	NamesDevice            bool   // it chose its GPU before joining
	CPUs                   unix.CPUSet
	// RDMABytes is what the links of the rank's process may register, or 0 if it has no RDMA.
	RDMABytes    int64
	Transports   config.Transports
	Algorithms   [config.Collectives]config.Algorithms
	Protocols    [config.Collectives]config.Protocols
	Hierarchy    config.Hierarchy
	Overlaid     bool // the rank plays a GPU of GOCCL_TOPO_OVERLAY
	Reproducible bool // the rank asks for reductions in rank order
	Rules
}

// MemberOf returns a member with only its settings.
func MemberOf(cfg *config.Config) Member {
	return Member{
		Transports: cfg.Transports, Algorithms: cfg.Algorithms, Protocols: cfg.Protocols,
		Hierarchy: cfg.Hierarchy, Overlaid: cfg.TopoOverlay != "", Rules: RulesOf(cfg), Reproducible: cfg.Reproducible,
	}
}

// GPU is what a rank tells the others at its first device call.
type GPU struct {
	UUID           [16]byte
	ResidentBlocks int32
	MaxBlocks      int32 // the user's cap, or 0
	MPS            bool
}

// Job is the members by rank, and what follows from them.
type Job struct {
	Members []Member
	// Hosts lists each host's ranks, in order of their first.
	Hosts [][]int
	// What all ranks allow.
	Transports config.Transports
	Algorithms [config.Collectives]config.Algorithms
	Protocols  [config.Collectives]config.Protocols
	Overlaid   bool
	// Reproducible is set if any rank asks.
	Reproducible bool

	onlyFlat, onlyLayered bool
	rdma                  bool       // only in predictions: hosts are joined as their NICs allow
	allRDMA               bool       // every rank has it
	rdmaBytes             int64      // the least that a rank with RDMA may register
	places                []place    // by rank
	allowance             *Allowance // nil if the job has its ranks to itself
	processes             int
	crowding              map[uint64]float64 // ranks per core, by machine
	hostPrices            *priceList         // nil unless the job is shared
}

type place struct{ host, seat int }

// Place returns a rank's index in Hosts, and its index there.
func (j *Job) Place(rank int) (host, seat int) { return j.places[rank].host, j.places[rank].seat }

// NewJob fails if the members' settings leave nothing to run.
func NewJob(members []Member) (*Job, error) {
	j := &Job{
		Members: members, crowding: map[uint64]float64{}, Overlaid: members[0].Overlaid,
		Transports: config.AllTransports, Algorithms: members[0].Algorithms, Protocols: members[0].Protocols,
	}
	hosts, processes, cpus := map[uint64]int{}, map[uint64]int{}, map[uint64]*unix.CPUSet{}
	for rank := range members {
		m := &members[rank]
		j.Transports, j.Reproducible = j.Transports&m.Transports, j.Reproducible || m.Reproducible
		for c := range config.Collectives {
			j.Algorithms[c], j.Protocols[c] = j.Algorithms[c]&m.Algorithms[c], j.Protocols[c]&m.Protocols[c]
		}
		if _, known := hosts[m.Host]; !known {
			hosts[m.Host], j.Hosts = len(j.Hosts), append(j.Hosts, nil)
		}
		if m.Overlaid != j.Overlaid {
			return nil, fmt.Errorf("only one of ranks 0 and %d has GOCCL_TOPO_OVERLAY set", rank)
		}
		j.onlyFlat, j.onlyLayered = j.onlyFlat || m.Hierarchy == config.Flat, j.onlyLayered || m.Hierarchy == config.Layered
		j.places = append(j.places, place{hosts[m.Host], len(j.Hosts[hosts[m.Host]])})
		j.Hosts[hosts[m.Host]] = append(j.Hosts[hosts[m.Host]], rank)
		processes[m.Process]++
		if cpus[m.Machine] == nil {
			cpus[m.Machine] = new(unix.CPUSet)
		}
		for i, word := range m.CPUs {
			cpus[m.Machine][i] |= word
		}
		j.crowding[m.Machine]++
	}
	for machine, set := range cpus {
		j.crowding[machine] /= float64(max(1, set.Count()))
	}
	j.processes = len(processes)
	j.shareRDMA(processes)
	if slices.Contains(j.Algorithms[:], 0) {
		return nil, errors.New("the ranks' NCCL_ALGO settings have no algorithm in common")
	}
	if j.onlyFlat && j.onlyLayered {
		return nil, errors.New("GOCCL_HIERARCHICAL is 0 on some ranks and 1 on others")
	}
	if slices.Contains(j.Protocols[:], 0) {
		return nil, errors.New("the ranks' NCCL_PROTO settings have no protocol in common")
	}
	return j, nil
}

// Size returns the number of ranks.
func (j *Job) Size() int { return len(j.Members) }

// Crowding returns the ranks per core on a rank's machine.
func (j *Job) Crowding(rank int) float64 { return j.crowding[j.Members[rank].Machine] }

// Expected returns the transport that two ranks will use if nothing is broken,
// or 0 if the settings leave none.
func (j *Job) Expected(a, b int, device bool) config.Transports {
	x, y := &j.Members[a], &j.Members[b]
	allowed := x.Transports & y.Transports
	switch {
	case x.Host == y.Host && allowed.Has(config.P2P) && (device || x.Process == y.Process):
		return config.P2P
	case x.Host == y.Host && allowed.Has(config.SHM):
		return config.SHM
	case allowed.Has(config.IB) && x.RDMABytes > 0 && y.RDMABytes > 0:
		return config.IB
	}
	return allowed & config.TCP
}

// CarriesHostMemory reports whether the settings leave a host link for every pair.
func (j *Job) CarriesHostMemory() bool {
	return j.Size() == 1 || j.Transports.Has(config.TCP) || j.allRDMA ||
		len(j.Hosts) == 1 && (j.Transports.Has(config.SHM) || j.Transports.Has(config.P2P) && j.processes == 1)
}

// Gated reports whether processes take turns on some GPU, so that no kernel may spin.
func (j *Job) Gated(gpus []GPU) bool {
	first := map[[16]byte]int{}
	for rank, g := range gpus {
		other, shared := first[g.UUID]
		if !shared {
			first[g.UUID] = rank
		} else if j.Members[rank].Process != j.Members[other].Process && (!g.MPS || !gpus[other].MPS) {
			return true
		}
	}
	return false
}
