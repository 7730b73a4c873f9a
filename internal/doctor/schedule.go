package doctor

import "slices"

// A pair is two ranks whose link is timed.
type pair [2]int

// schedule returns the pairs to time, in rounds. A host has at most one pair in a round,
// so no two compete for its NICs or its memory.
//
// Between hosts a rank meets those in the same seat, which takes each NIC's way.
func schedule(hostOf []string) (rounds [][]pair) {
	var hosts [][]int
	index := map[string]int{}
	for rank, name := range hostOf {
		if _, seen := index[name]; !seen {
			index[name], hosts = len(hosts), append(hosts, nil)
		}
		hosts[index[name]] = append(hosts[index[name]], rank)
	}
	var busy [][]bool // by round and host
	add := func(a, b int) {
		first, second := index[hostOf[a]], index[hostOf[b]]
		round := slices.IndexFunc(busy, func(hosts []bool) bool { return !hosts[first] && !hosts[second] })
		if round < 0 {
			round, rounds, busy = len(rounds), append(rounds, nil), append(busy, make([]bool, len(hosts)))
		}
		rounds[round], busy[round][first], busy[round][second] = append(rounds[round], pair{a, b}), true, true
	}
	for _, ranks := range hosts {
		for _, p := range sample(len(ranks)) {
			add(ranks[p[0]], ranks[p[1]])
		}
	}
	for _, p := range sample(len(hosts)) {
		a, b := hosts[p[0]], hosts[p[1]]
		for seat := range max(len(a), len(b)) {
			add(a[seat%len(a)], b[seat%len(b)])
		}
	}
	return rounds
}

// sample returns all pairs among a few things. Among many, each meets its two
// neighbours and two that are far away.
func sample(n int) (pairs []pair) {
	const few = 8
	for a := range n {
		if n > few {
			pairs = append(pairs, pair{a, (a + 1) % n}, pair{a, (a + (n-1)/2) % n})
			continue
		}
		for b := range a {
			pairs = append(pairs, pair{b, a})
		}
	}
	return pairs
}
