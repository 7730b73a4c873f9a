package planner

import (
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/plan"
)

// sampleHosts is the size of the cluster whose plans stand for a larger one's.
const sampleHosts = 8

// timedSeats is the most ranks of a host whose steps are priced. All count towards its wires' loads.
const timedSeats = 24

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

// price gives an option of root 0 its name and tariff, from the plans of some of the job's ranks.
func (p *Planner) price(o *Option, kind plan.Collective, a algorithm) {
	c, s := p.cluster, p.cluster.sample(a.direct())
	o.tariff = &tariff{
		channels: a.channels, joins: a.joins(),
		// A sample cannot vouch for the hosts that it leaves out, nor for the widest steps,
		deep: a.pool == layeredPool && (len(c.kinds()) > sampleHosts || c.widths(1).seats > directOnOneHost),
		// nor for other roots.
		partial: kind != plan.AllReduce && kind.Reduces() && !a.direct() && c.size > 2,
		lends:   c.size > 1 && (kind != plan.AllReduce || a.id != config.OneShot),
	}
	build, small, large := a.on(&s.cluster, 0), a.reach(&s.cluster), a.reach(c)
	var busiest [len(o.costs[bulk])]float64
	var hops int
	for _, host := range s.priced {
		loads := loads{}
		seats := s.wiring[host].pricedSeats()
		for i, seat := range seats {
			rank := s.hosts[host][seat]
			share := build(rank)
			o.Name, o.blocks, hops = share.Name, share.Blocks/small.parts*large.parts, share.Hops+large.hops-small.hops
			o.deep = o.deep || !share.FitsOneRound()
			if kind == plan.Broadcast && rank == 0 {
				dropOwnOutput(share)
			}
			flows := share.Flows()
			partial := slices.ContainsFunc(flows, func(f plan.Flow) bool { return f.Wide > 0 })
			o.partial = o.partial || partial
			if i%ceilDiv(len(seats), timedSeats) == 0 {
				p.priceRank(o, share, s, rank, partial)
			}
			for _, f := range flows {
				f.Peer = s.rank(f.Peer)
				growth := large.local / small.local
				if p.model.remote(s.rank(rank), f.Peer) {
					growth = large.remote / small.remote
				}
				loads.add(f, growth/float64(share.Blocks), p.model.crossings(s.rank(rank), f, a.id == config.Ring && a.pool == trunkPool))
			}
		}
		for log := range busiest {
			busiest[log] = max(busiest[log], loads.busiest(1<<log))
		}
	}
	if len(s.hosts) == 1 {
		large.remoteHops = 0
	}
	finish := func(costs *[4]plan.Cost, framing float64) {
		for log, cost := range costs {
			costs[log] = cost.Sharing(framing*busiest[log]).Spanning(o.blocks, hops, large.remoteHops)
			if kind.Rooted() {
				costs[log] = costs[log].OneWay()
			}
		}
	}
	finish(&o.costs[bulk], 1)
	finish(&o.costs[lines], 2)
	finish(&o.mapped, 1)
}

// dropOwnOutput leaves what the root of a Broadcast does in place, as it mostly is.
func dropOwnOutput(share *plan.Plan) {
	for i, channel := range share.Channels {
		for s := range channel {
			channel[s].Dsts = slices.DeleteFunc(channel[s].Dsts, func(o plan.Operand) bool { return o.Peer == plan.Local })
		}
		share.Channels[i] = slices.DeleteFunc(channel, func(s plan.Step) bool { return len(s.Dsts) == 0 })
	}
}

func (p *Planner) priceRank(o *Option, share *plan.Plan, s *sample, rank int, partial bool) {
	peers, known := share.Peers(), map[int]plan.LinkRate{}
	ratesOf := func(protocol int) plan.Rates {
		rates := p.model.rates(s.rank(rank), protocol)
		for _, peer := range peers {
			l := rates.Link(s.rank(peer))
			l.Latency, l.Message, l.Bandwidth = coarse(l.Latency), coarse(l.Message), coarse(l.Bandwidth)
			l.Remote = p.model.remote(s.rank(rank), s.rank(peer))
			known[peer] = l
		}
		rates.Step, rates.Memory = coarse(rates.Step), coarse(rates.Memory)
		rates.Link = func(peer int) plan.LinkRate { return known[peer] }
		return rates
	}
	raise := func(costs *[4]plan.Cost, rates plan.Rates, wide bool) {
		var cost plan.Cost
		for log := range costs {
			if log == 0 || wide {
				cost = share.Price(rates, 1<<log)
			}
			costs[log] = cost.Max(costs[log])
		}
	}
	if p.model.device {
		raise(&o.costs[lines], ratesOf(lines), false) // lines carry no wide results
	}
	rates := ratesOf(bulk)
	raise(&o.mapped, rates, partial)
	for _, peer := range peers {
		l := known[peer]
		if !l.Remote {
			// An offer and its return go each way. Between mapped ranks they stand in for two
			// hops, and on the host they otherwise travel beside the data.
			trips := 2
			if l.Mapped || !p.model.device {
				trips = max(0, trips-share.Hops)
			}
			o.offers = max(o.offers, float64(float64(trips)*l.Latency)+float64(float64(4*len(peers))*l.Message))
		}
		l.Mapped = false
		known[peer] = l
	}
	raise(&o.costs[bulk], rates, partial)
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
