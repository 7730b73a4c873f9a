package ring

import (
	"math"
	"math/bits"
	"slices"
)

// A pricer finds the tour that pays the least toll, exactly, by Held and Karp's
// dynamic program over sets of GPUs. Its time doubles with each GPU.
type pricer struct {
	p    *problem
	n    int
	arc  []*arc    // by from*n + to
	fare []float64 // of arc; infinite where there is none
	paid []float64 // by visited*n + last: the cheapest way from the start
}

// maxPricedGPUs keeps one pricing near a millisecond.
const maxPricedGPUs = 10

func newPricer(p *problem) *pricer {
	n := len(p.next)
	c := &pricer{p: p, n: n, arc: make([]*arc, n*n), fare: make([]float64, n*n), paid: make([]float64, n<<n)}
	for _, arcs := range p.next {
		for _, a := range arcs {
			c.arc[a.from*n+a.to] = a
		}
	}
	return c
}

func (a *arc) fare(tolls []float64) float64 {
	if a == nil {
		return math.Inf(1)
	}
	sum := 0.0
	for _, s := range a.loads {
		sum += s.amount * tolls[s.lane]
	}
	return sum
}

// cheapest takes a toll for each lane. Its fare is infinite if no tour exists.
func (c *pricer) cheapest(tolls []float64) (best tour, fare float64) {
	for i, a := range c.arc {
		c.fare[i] = a.fare(tolls)
	}
	fare = math.Inf(1)
	full := c.paid[(1<<c.n-1)*c.n:]
	if !c.p.multiHost() {
		c.spread(0)
		for last, paid := range full {
			if sum := paid + c.fare[last*c.n]; sum < fare {
				best, fare = append(c.trace(last), c.arc[last*c.n]), sum
			}
		}
		return best, fare
	}
	entries, exits := c.p.gates(c.p.entries, tolls, Identity(c.n)), c.p.gates(c.p.exits, tolls, Identity(c.n))
	for first := range c.n {
		c.spread(first)
		for last, paid := range full {
			for i, in := range entries[first] {
				if out := exits[last][i]; in.fare+paid+out.fare < fare {
					best, fare = slices.Concat(tour{in.arc}, c.trace(last), tour{out.arc}), in.fare+paid+out.fare
				}
			}
		}
	}
	return best, fare
}

type gate struct {
	arc  *arc
	fare float64
}

// gates returns the cheapest of the arcs to or from the network, by the region
// of their GPU and, if rings keep to one NIC, by NIC.
func (p *problem) gates(arcs []*arc, tolls []float64, region []int) [][]gate {
	width := 1
	if p.sameNIC {
		width = len(p.nics)
	}
	gates := slices.Collect(slices.Chunk(make([]gate, len(region)*width), width))
	for _, a := range arcs {
		g := &gates[region[max(a.from, a.to)]][a.nic%width]
		if g.arc != nil && g.fare == 0 {
			continue
		}
		if fare := a.fare(tolls); g.arc == nil || fare < g.fare {
			*g = gate{a, fare}
		}
	}
	return gates
}

// spread fills paid for paths that begin at first.
func (c *pricer) spread(first int) {
	for i := range c.paid {
		c.paid[i] = math.Inf(1)
	}
	c.paid[(1<<first)*c.n+first] = 0
	all := uint(1)<<c.n - 1
	for visited := uint(1) << first; visited < all; visited = (visited + 1) | 1<<first {
		for lasts := visited; lasts != 0; lasts &= lasts - 1 {
			last := bits.TrailingZeros(lasts)
			paid := c.paid[int(visited)*c.n+last]
			if paid > math.MaxFloat64 {
				continue
			}
			for rest := all &^ visited; rest != 0; rest &= rest - 1 {
				to := bits.TrailingZeros(rest)
				slot := &c.paid[(int(visited)|1<<to)*c.n+to]
				if sum := paid + c.fare[last*c.n+to]; sum < *slot {
					*slot = sum
				}
			}
		}
	}
}

// trace returns the cheapest path through all GPUs that ends at last.
func (c *pricer) trace(last int) tour {
	path := make(tour, c.n-1, c.n)
	visited := 1<<c.n - 1
	for i := range slices.Backward(path) {
		visited &^= 1 << last
		least := math.Inf(1)
		for from := range c.n {
			if sum := c.paid[visited*c.n+from] + c.fare[from*c.n+last]; sum < least {
				least, path[i] = sum, c.arc[from*c.n+last]
			}
		}
		last = path[i].from
	}
	return path
}
