package planner

import (
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/plan"
)

// sampleHosts is the size of the cluster whose plans stand for a larger one's.
const sampleHosts = 8

// A sample is a cluster that stands for the job.
type sample struct {
	cluster
	real   []int // the job's rank, by ours
	priced []int // the hosts to look at
}

// sample returns the whole job, or a few hosts of it that include one of each of
// the first kinds.
func (c *cluster) sample(whole bool) *sample {
	kinds := c.kinds()
	hosts := kinds[:min(len(kinds), sampleHosts)]
	s := new(sample)
	if whole || len(c.hosts) <= sampleHosts {
		s.cluster, s.priced = *c, hosts
	} else {
		for i := range hosts {
			s.priced = append(s.priced, i)
		}
		for host := 0; len(hosts) < sampleHosts; host++ {
			if !slices.Contains(hosts, host) {
				hosts = append(hosts, host)
			}
		}
		for _, host := range hosts {
			ranks := make([]int, len(c.hosts[host]))
			for seat := range ranks {
				ranks[seat] = len(s.real) + seat
			}
			s.hosts, s.wiring, s.real = append(s.hosts, ranks), append(s.wiring, c.wiring[host]), append(s.real, c.hosts[host]...)
		}
		s.size = len(s.real)
	}
	// These include a tree's root, an inner node and a leaf.
	s.priced = slices.Concat(s.priced, []int{min(1, len(s.hosts)-1), len(s.hosts) / 2})
	slices.Sort(s.priced)
	s.priced = slices.Compact(s.priced)
	return s
}

func (s *sample) rank(ours int) int {
	if s.real == nil {
		return ours
	}
	return s.real[ours]
}

// pricedSeats leaves out ranks that neither differ from these nor share a link with them.
func (l *Layout) pricedSeats() []int {
	n := len(l.Seats)
	seats := slices.Concat([]int{0, n / 2, n - 1, l.Rings[0].Seats[n-1]}, l.Owners)
	for seat := range n {
		if l.wired() || l.Networked && n <= directAcrossHosts {
			seats = append(seats, seat)
		}
	}
	slices.Sort(seats)
	return slices.Compact(seats)
}

// price fills in an option's costs, from the plans of some of the job's ranks.
func (p *Planner) price(o *Option, a algorithm) {
	s := p.cluster.sample(config.Direct.Has(a.id))
	build, small, large := a.on(&s.cluster), a.reach(&s.cluster), a.reach(p.cluster)
	var busiest [len(o.costs[bulk])]float64
	var hops int
	for _, host := range s.priced {
		loads := loads{}
		for _, seat := range s.wiring[host].pricedSeats() {
			rank := s.hosts[host][seat]
			share := build(rank)
			o.Name, o.blocks, hops = share.Name, share.Blocks/small.parts*large.parts, share.Hops+large.hops-small.hops
			p.priceRank(o, share, s, rank)
			for _, f := range share.Flows() {
				f.Peer = s.rank(f.Peer)
				growth := large.local / small.local
				if p.model.remote(s.rank(rank), f.Peer) {
					growth = large.remote / small.remote
				}
				loads.add(f, growth/float64(share.Blocks), p.model.crossings(s.rank(rank), f, a.id == config.Ring && !a.layered))
			}
		}
		for log := range busiest {
			busiest[log] = max(busiest[log], loads.busiest(1<<log))
		}
	}
	if len(s.hosts) == 1 {
		large.remoteHops = 0
	}
	for protocol := range o.costs {
		framing := [protocols]float64{bulk: 1, lines: 2}[protocol]
		for log, cost := range o.costs[protocol] {
			o.costs[protocol][log] = cost.Sharing(framing*busiest[log]).Spanning(o.blocks, hops, large.remoteHops)
		}
	}
}

func (p *Planner) priceRank(o *Option, share *plan.Plan, s *sample, rank int) {
	partial := slices.ContainsFunc(share.Flows(), func(f plan.Flow) bool { return f.Wide > 0 })
	o.partial, o.deep = o.partial || partial, o.deep || !share.FitsOneRound()
	for protocol := range o.costs {
		rates := p.model.rates(s.rank(rank), protocol)
		link, known := rates.Link, map[int]plan.LinkRate{}
		for _, peer := range share.Peers() {
			l := link(s.rank(peer))
			l.Latency, l.Message, l.Bandwidth = coarse(l.Latency), coarse(l.Message), coarse(l.Bandwidth)
			l.Remote = p.model.remote(s.rank(rank), s.rank(peer))
			known[peer] = l
		}
		rates.Step, rates.Memory = coarse(rates.Step), coarse(rates.Memory)
		rates.Link = func(peer int) plan.LinkRate { return known[peer] }
		var cost plan.Cost
		for log := range o.costs[protocol] {
			if log == 0 || partial && protocol == bulk { // lines carry no wide results
				cost = share.Price(rates, 1<<log)
			}
			o.costs[protocol][log] = cost.Max(o.costs[protocol][log])
		}
	}
}

// coarse drops the last bits of a rate, which depend on whether the processor
// fuses multiplication and addition.
func coarse(rate float64) float64 { return float64(float32(rate)) }

// loads holds, by wire of one host, the seconds that a byte of the buffer keeps
// it busy with elements and with partial results.
type loads map[wire]struct{ narrow, wide float64 }

func (l loads) add(f plan.Flow, perBlock float64, crossings []crossing) {
	for _, c := range crossings {
		load := l[c.wire]
		load.narrow += float64(float64(f.Narrow) * perBlock * c.perByte)
		load.wide += float64(float64(f.Wide) * perBlock * c.perByte)
		l[c.wire] = load
	}
}

func (l loads) busiest(widen int) float64 {
	most := 0.0
	for _, load := range l {
		most = max(most, load.narrow+float64(load.wide*float64(widen)))
	}
	return most
}
