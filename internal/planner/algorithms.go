package planner

import (
	"math/bits"
	"slices"

	"github.com/goccl/goccl/plan"
)

const (
	// Direct plans link every pair, so unless forced they stop at these sizes.
	directOnOneHost   = 64
	directAcrossHosts = 16
	// treePeers is the most neighbours that a double tree gives a host, and
	// ringPeers a ring.
	treePeers = 4
	ringPeers = 2
	// trunkPeers is the fewest peers that rings and trees keep room for.
	trunkPeers = ringPeers + 2*treePeers
)

// A cluster is hosts whose ranks are numbered from 0: a job, or a part of one.
type cluster struct {
	hosts  [][]int
	wiring Wiring
	size   int
}

// ranks returns the ranks that sit in a host's seats.
func (c *cluster) ranks(host int, seats []int) []int {
	ranks := make([]int, len(seats))
	for i, seat := range seats {
		ranks[i] = c.hosts[host][seat]
	}
	return ranks
}

// dealt gives hosts that have fewer rings, chains or owners than others theirs in turn.
func dealt[T any](items []T, i int) T { return items[i%len(items)] }

// kinds returns the first host of each layout.
func (c *cluster) kinds() []int {
	var first []int
	seen := map[*Layout]bool{}
	for host, l := range c.wiring {
		if !seen[l] {
			seen[l], first = true, append(first, host)
		}
	}
	return first
}

type builder func(rank int) *plan.Plan

func (c *cluster) rings(channels int) [][]int {
	rings := make([][]int, channels)
	for i := range rings {
		for host, l := range c.wiring {
			rings[i] = append(rings[i], c.ranks(host, dealt(l.Rings, i).Seats)...)
		}
	}
	return rings
}

func (c *cluster) trees(channels int) [][2][][]int {
	doubles := make([][2][][]int, channels)
	for i := range doubles {
		var chains [][]int
		for host, l := range c.wiring {
			if l.Chains == nil { // a tree is shallower than a chain
				chains = slices.AppendSeq(chains, slices.Chunk(c.hosts[host], 1))
			} else {
				chains = append(chains, c.ranks(host, dealt(l.Chains, i)))
			}
		}
		doubles[i] = [2][][]int{chains, chains}
	}
	return doubles
}

func (c *cluster) hierarchical(shards int, build func(int, *plan.Hierarchy) *plan.Plan) builder {
	owners := make([][]int, shards)
	for shard := range owners {
		for host, l := range c.wiring {
			owners[shard] = append(owners[shard], c.hosts[host][dealt(l.Owners, shard)])
		}
	}
	h, err := plan.NewHierarchy(c.hosts, owners)
	if err != nil {
		panic(err) // the hosts are a job's, and the owners are their seats
	}
	return func(rank int) *plan.Plan { return build(rank, h) }
}

// A reach is how a plan grows with its job.
type reach struct {
	parts            int // to which its blocks are proportional
	hops, remoteHops int // hops lacks a constant
	// To these the traffic on a link is proportional, inside and between hosts.
	local, remote float64
}

func lap(n int) float64 { return float64(max(1, n-1)) / float64(n) }

func ringReach(c *cluster) reach {
	return reach{c.size, 2 * c.size, 2 * len(c.hosts), lap(c.size), lap(c.size)}
}

func lapReach(c *cluster) reach { return reach{c.size, c.size, len(c.hosts), lap(c.size), lap(c.size)} }

func chainReach(c *cluster) reach { return reach{1, c.size, len(c.hosts) - 1, 1, 1} }

func hierRingReach(c *cluster) reach {
	n := len(c.hosts)
	return reach{n, 2 * n, 2 * (n - 1), 1, lap(n)}
}

func treeReach(c *cluster) reach {
	hops := 2 * bits.Len(uint(len(c.hosts)-1))
	return reach{1, hops, hops, 1, 1}
}

func directReach(*cluster) reach { return reach{1, 0, 2, 1, 1} }

// widths is the most that any host has of each.
type widths struct{ rings, trees, shards, seats int }

func (c *cluster) widths(maxChannels int) widths {
	w := widths{trees: 1}
	for _, host := range c.kinds() {
		l := c.wiring[host]
		w = widths{max(w.rings, len(l.Rings)), max(w.trees, len(l.Chains)), max(w.shards, len(l.Owners)), max(w.seats, len(l.Seats))}
	}
	w.rings, w.trees = min(w.rings, maxChannels), min(w.trees, maxChannels)
	return w
}

// trunkPeers bounds the peers that the rings and the trees together give a rank.
func (c *cluster) trunkPeers(w widths) int {
	kinds, most := c.kinds(), 0
	for _, host := range kinds {
		most = max(most, c.wiring[host].trunkPeers(w, len(kinds) == 1))
	}
	return most
}

// trunkPeers is the bound for one host. If all hosts are alike, channels that end
// at the same seats have the same peers on other hosts.
func (l *Layout) trunkPeers(w widths, alike bool) int {
	const inside, previousHost, nextHost, firstOfTree = 0, 1, 2, 3
	type peer struct{ where, seat int }
	peers, most := map[int]map[peer]bool{}, 0
	link := func(seat, where, other, channel int) {
		if where != inside && !alike {
			other = channel
		}
		if peers[seat] == nil {
			peers[seat] = map[peer]bool{}
		}
		peers[seat][peer{where, other}] = true
		most = max(most, len(peers[seat]))
	}
	chain := func(seats []int) {
		for i, seat := range seats[1:] {
			link(seat, inside, seats[i], 0)
			link(seats[i], inside, seat, 0)
		}
	}
	for i := range w.rings {
		seats := dealt(l.Rings, i).Seats
		first, last := seats[0], seats[len(seats)-1]
		chain(seats)
		link(first, previousHost, last, i)
		link(last, nextHost, first, i)
	}
	if l.Chains == nil {
		return most + treePeers
	}
	for i := range w.trees {
		seats := dealt(l.Chains, i)
		chain(seats)
		for n := range treePeers {
			link(seats[0], firstOfTree+n, seats[0], i)
		}
	}
	return most
}

// layeredPeers bounds the peers that all hierarchical plans together give a rank.
func (c *cluster) layeredPeers(w widths) int {
	most, perShard := 0, ringPeers+treePeers
	if len(c.hosts) <= joinedHosts {
		perShard = max(perShard, len(c.hosts)-1)
	}
	for _, host := range c.kinds() {
		l := c.wiring[host]
		most = max(most, len(l.Seats)-1+perShard*ceilDiv(w.shards, max(1, len(l.Owners))))
	}
	return most
}
