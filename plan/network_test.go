package plan_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
)

// cluster is a job in which every rank has a NIC of its own.
type cluster struct {
	plans  []*plan.Plan
	hostOf []int
}

func newCluster(hosts [][]int, plans []*plan.Plan) cluster {
	c := cluster{plans, make([]int, len(plans))}
	for host, ranks := range hosts {
		for _, rank := range ranks {
			c.hostOf[rank] = host
		}
	}
	return c
}

func (c cluster) remote(rank, peer int) bool {
	return peer != plan.Local && c.hostOf[peer] != c.hostOf[rank]
}

// load returns the number of blocks that each rank's NIC sends.
func (c cluster) load() []int {
	load := make([]int, len(c.plans))
	for rank, p := range c.plans {
		for _, step := range slices.Concat(p.Channels...) {
			for _, dst := range step.Dsts {
				if c.remote(rank, dst.Peer) {
					load[rank]++
				}
			}
		}
	}
	return load
}

// Times in the simulated cluster, where a NIC sends a chunk in one unit.
const (
	simulatedLatency = 0.25
	simulatedStep    = 0.05
)

// timedQueue holds the times at which each message arrived and its slot was freed.
type timedQueue struct{ arrived, freed []float64 }

// simulation runs single-channel plans as a CPU does, on a model clock.
type simulation struct {
	cluster
	queues       map[[2]int]*timedQueue
	now, nicFree []float64
}

func (s *simulation) queue(from, to int) *timedQueue {
	key := [2]int{from, to}
	if s.queues[key] == nil {
		s.queues[key] = &timedQueue{}
	}
	return s.queues[key]
}

// try runs a step unless it needs one that has not run yet.
func (s *simulation) try(rank int, step plan.Step) bool {
	isLocal := func(o plan.Operand) bool { return o.Peer == plan.Local }
	srcs, dsts := slices.DeleteFunc(slices.Clone(step.Srcs), isLocal), slices.DeleteFunc(slices.Clone(step.Dsts), isLocal)
	start := s.now[rank]
	for _, src := range srcs {
		q := s.queue(src.Peer, rank)
		if len(q.arrived) == len(q.freed) {
			return false
		}
		start = max(start, q.arrived[len(q.freed)])
	}
	for _, dst := range dsts {
		q := s.queue(rank, dst.Peer)
		if reused := len(q.arrived) - plan.Depth; reused >= len(q.freed) {
			return false
		} else if reused >= 0 {
			start = max(start, q.freed[reused])
		}
	}
	end := start + simulatedStep
	s.now[rank] = end
	for _, src := range srcs {
		q, freed := s.queue(src.Peer, rank), end
		if s.remote(rank, src.Peer) {
			freed += simulatedLatency
		}
		q.freed = append(q.freed, freed)
	}
	for _, dst := range dsts {
		q, arrived := s.queue(rank, dst.Peer), end
		if s.remote(rank, dst.Peer) {
			s.nicFree[rank] = max(s.nicFree[rank], end) + 1
			arrived = s.nicFree[rank] + simulatedLatency
		}
		q.arrived = append(q.arrived, arrived)
	}
	return true
}

// duration returns the time that the cluster takes for so many chunks a block.
func (c cluster) duration(chunks int) float64 {
	size := len(c.plans)
	s := simulation{c, map[[2]int]*timedQueue{}, make([]float64, size), make([]float64, size)}
	next := make([]int, size)
	for moved := true; moved; {
		moved = false
		for rank, p := range c.plans {
			steps := p.Channels[0]
			for end := (chunks + steps.MaxLag()) * len(steps); next[rank] < end; next[rank]++ {
				step := steps[next[rank]%len(steps)]
				if chunk := next[rank]/len(steps) - step.Lag; chunk >= 0 && chunk < chunks && !s.try(rank, step) {
					break
				}
				moved = true
			}
		}
	}
	return slices.Max(s.now)
}

// Once the pipeline is full, a further chunk costs only the time that the
// busiest NIC needs for it: latency, reductions and the other NICs all overlap.
func TestBusiestNICNeverIdles(t *testing.T) {
	const chunks = 48
	check := func(hosts [][]int, plans []*plan.Plan) {
		c := newCluster(hosts, plans)
		perChunk := (c.duration(2*chunks) - c.duration(chunks)) / chunks
		if busiest := float64(slices.Max(c.load())); math.Abs(perChunk/busiest-1) > 0.02 {
			t.Errorf("%s on %v: a chunk takes %.2f, the busiest NIC %v", plans[0].Name, hosts, perChunk, busiest)
		}
	}
	for _, size := range []int{2, 3, 4, 7, 16} {
		check(evenHosts(size, 1), twoShots(size))
		check(evenHosts(size, 1), ringPlans(ring.Identity(size)))
	}
	for _, hosts := range [][][]int{
		evenHosts(2, 1), evenHosts(5, 1), evenHosts(16, 1), evenHosts(2, 4), evenHosts(3, 4), evenHosts(8, 4),
		hostsOf(4, 2), hostsOf(4, 3, 4), hostsOf(4, 4, 1, 4), hostsOf(4, 2, 2), hostsOf(6, 3, 2, 4),
	} {
		check(hosts, treePlans(hosts))
		check(hosts, hierRing.dealt(t, hosts))
		check(hosts, hierTree.dealt(t, hosts))
	}
}

func TestHierRingSendsTheLeastPossible(t *testing.T) {
	for _, hosts := range [][][]int{hostsOf(3), evenHosts(2, 4), evenHosts(5, 3), hostsOf(4, 1, 3, 2)} {
		plans, owners := hierRing.dealt(t, hosts), plan.DealShards(hosts)
		// Of a shard's H blocks, its owner sends 2(H-1).
		want := make([]int, len(plans))
		for _, owner := range slices.Concat(owners...) {
			want[owner] += 2 * (len(hosts) - 1)
		}
		if got := newCluster(hosts, plans).load(); !slices.Equal(got, want) || plans[0].Blocks != len(owners)*len(hosts) {
			t.Errorf("hosts %v: the ranks send %v of %d blocks, want %v", hosts, got, plans[0].Blocks, want)
		}
	}
}

func TestTreeHostsSendAtMostTwiceTheBuffer(t *testing.T) {
	for hosts := 1; hosts <= 33; hosts++ {
		layout := evenHosts(hosts, 2)
		for _, plans := range [][]*plan.Plan{treePlans(layout), hierTree.dealt(t, layout)} {
			load := newCluster(layout, plans).load()
			for host, ranks := range layout {
				if sent := load[ranks[0]] + load[ranks[1]]; sent > 2*plans[0].Blocks {
					t.Errorf("%s: host %d of %d sends %d of %d blocks", plans[0].Name, host, hosts, sent, plans[0].Blocks)
				}
			}
		}
	}
}

func TestBadHierarchies(t *testing.T) {
	good := [][]int{{0, 2}, {1}}
	for _, c := range []struct {
		hosts, owners [][]int
		want          string
	}{
		{nil, nil, "no hosts"},
		{[][]int{{0}, {}}, nil, "host 1 has no ranks"},
		{[][]int{{0}, {2}}, nil, "host 1 lists rank 2 in a job of 2"},
		{[][]int{{-1}}, nil, "host 0 lists rank -1"},
		{[][]int{{1}, {1}}, nil, "rank 1 is listed twice"},
		{good, plan.DealShards([][]int{{0}, {}}), "no shards"},
		{good, [][]int{{0}}, "shard 0 has 1 owners for 2 hosts"},
		{good, [][]int{{0, 1}, {0, 2}}, "rank 2, an owner of shard 1, is not on host 1"},
		{good, [][]int{{0, 7}}, "rank 7"},
	} {
		if _, err := plan.NewHierarchy(c.hosts, c.owners); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("hosts %v, owners %v: got %v, want %q", c.hosts, c.owners, err, c.want)
		}
	}
}
