package plan

import (
	"errors"
	"fmt"
	"slices"
)

// Hierarchy says which ranks share a host, and which of them carries each
// shard of the buffer over the network.
type Hierarchy struct {
	hosts  [][]int
	owners [][]int
	hostOf []int
}

// NewHierarchy checks a layout and keeps the slices, which must not change.
// hosts[h] lists the ranks of host h; together they are 0 to n-1, in any order.
// owners[s][h] is the rank of host h that owns shard s. Shards are equal parts
// of the buffer, and a rank may own any number of them, or none.
func NewHierarchy(hosts, owners [][]int) (*Hierarchy, error) {
	hostOf, err := indexHosts(hosts)
	if err != nil {
		return nil, err
	}
	if len(owners) == 0 {
		return nil, errors.New("plan: the hierarchy has no shards")
	}
	for shard, ranks := range owners {
		if len(ranks) != len(hosts) {
			return nil, fmt.Errorf("plan: shard %d has %d owners for %d hosts", shard, len(ranks), len(hosts))
		}
		for host, rank := range ranks {
			if rank < 0 || rank >= len(hostOf) || hostOf[rank] != host {
				return nil, fmt.Errorf("plan: rank %d, an owner of shard %d, is not on host %d", rank, shard, host)
			}
		}
	}
	return &Hierarchy{hosts, owners, hostOf}, nil
}

// indexHosts returns each rank's host.
func indexHosts(hosts [][]int) ([]int, error) {
	if len(hosts) == 0 {
		return nil, errors.New("plan: the hierarchy has no hosts")
	}
	size := 0
	for host, ranks := range hosts {
		if len(ranks) == 0 {
			return nil, fmt.Errorf("plan: host %d has no ranks", host)
		}
		size += len(ranks)
	}
	hostOf := slices.Repeat([]int{-1}, size)
	for host, ranks := range hosts {
		for _, rank := range ranks {
			if rank < 0 || rank >= size {
				return nil, fmt.Errorf("plan: host %d lists rank %d in a job of %d ranks", host, rank, size)
			}
			if hostOf[rank] >= 0 {
				return nil, fmt.Errorf("plan: rank %d is listed twice, on hosts %d and %d", rank, hostOf[rank], host)
			}
			hostOf[rank] = host
		}
	}
	return hostOf, nil
}

// DealShards returns owners for [NewHierarchy]. candidates[h] lists the ranks
// of host h that should talk to the network; there are as many shards as the
// longest list has ranks, and each host deals them out in turn. It returns nil
// if a list is empty.
func DealShards(candidates [][]int) [][]int {
	shards := 0
	for _, ranks := range candidates {
		if len(ranks) == 0 {
			return nil
		}
		shards = max(shards, len(ranks))
	}
	owners := make([][]int, shards)
	for shard := range owners {
		owners[shard] = make([]int, len(candidates))
		for host, ranks := range candidates {
			owners[shard][host] = ranks[shard%len(ranks)]
		}
	}
	return owners
}

// Hosts returns the number of hosts.
func (h *Hierarchy) Hosts() int { return len(h.hosts) }

// LocalHops returns the number of messages between a shard's owner on a host
// and the farthest other rank there: 1, or 0 if the owner is alone.
func (h *Hierarchy) LocalHops(host int) int { return min(len(h.hosts[host])-1, 1) }
