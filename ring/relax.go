package ring

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"
)

// A flow is a tour at a rate of its own.
type flow struct {
	tour tour
	gbps float64
}

// relax solves the linear program in which any number of rings run at any rates.
// Cuts overrate a machine whose rings must cross them several times; the
// program's dual gives the tolls of the tightest possible proof, which relax adds
// to b. It returns the program's rings as a hint for the search, or nothing if
// the machine is too large.
//
// It is the revised simplex method, with the cheapest tour as the entering
// column. The proof rests on that tour's exact fare, not on the method's accuracy.
func (b *bounds) relax() []flow {
	const maxLanes, maxPivots = 320, 600
	s := newSimplex(b)
	if len(b.p.next) > maxPricedGPUs || len(s.lanes) > maxLanes {
		return nil
	}
	s.start()
	prices := newPricer(b.p)
	tolls := make([]float64, len(b.p.capacity))
	for range maxPivots {
		column := make([]float64, len(s.lanes))
		if row := floats.MinIdx(s.duals); s.duals[row] < -epsilon {
			column[row] = 1 // the lane's slack enters
			s.pivot(column, nil)
			continue
		}
		var pr proof
		for row, lane := range s.lanes {
			if tolls[lane] = 0; s.duals[row] > epsilon {
				tolls[lane] = s.duals[row]
				pr.tolls = append(pr.tolls, share{lane, tolls[lane]})
			}
		}
		var t tour
		if t, pr.fare = prices.cheapest(tolls); t == nil {
			b.gbps = 0
			return nil
		}
		if pr.fare > epsilon && pr.limit(b.capacity) < b.gbps {
			b.add(pr)
		}
		if pr.fare > 1-1e-7 || s.total() >= b.gbps {
			break
		}
		loads := b.p.loads([]tour{t})
		for row, lane := range s.lanes {
			column[row] = loads[lane]
		}
		s.pivot(column, t)
	}
	return slices.DeleteFunc(s.basis, func(f flow) bool { return f.tour == nil })
}

// A simplex has a row for each lane in use.
type simplex struct {
	capacity []float64 // by lane
	lanes    []int
	basis    []flow // without a tour: a lane's slack
	inverse  [][]float64
	duals    []float64
}

func newSimplex(b *bounds) *simplex {
	s := &simplex{capacity: b.p.capacity}
	for lane, load := range b.lightest {
		if load > 0 {
			s.lanes = append(s.lanes, lane)
		}
	}
	return s
}

// start begins with no rings. Capacities are nudged apart, since ties make the
// method stall.
func (s *simplex) start() {
	rows := len(s.lanes)
	s.duals = make([]float64, rows)
	for row, lane := range s.lanes {
		_, nudge := math.Modf(float64(row+1) * math.Phi)
		s.basis = append(s.basis, flow{gbps: s.capacity[lane] * (1 + 1e-6*nudge)})
		s.inverse = append(s.inverse, make([]float64, rows))
		s.inverse[row][row] = 1
	}
}

func (s *simplex) total() float64 {
	sum := 0.0
	for _, f := range s.basis {
		if f.tour != nil {
			sum += f.gbps
		}
	}
	return sum
}

// pivot brings in a tour, or a slack if t is nil.
func (s *simplex) pivot(column []float64, t tour) {
	change := make([]float64, len(column))
	leaving, step := -1, math.Inf(1)
	for row := range column {
		change[row] = floats.Dot(s.inverse[row], column)
		if change[row] > 1e-7 && s.basis[row].gbps/change[row] < step {
			leaving, step = row, s.basis[row].gbps/change[row]
		}
	}
	if leaving < 0 {
		return
	}
	gain := -floats.Dot(s.duals, column)
	if t != nil {
		gain++
	}
	floats.Scale(1/change[leaving], s.inverse[leaving])
	floats.AddScaled(s.duals, gain, s.inverse[leaving])
	for row, c := range change {
		if row != leaving && c != 0 {
			floats.AddScaled(s.inverse[row], -c, s.inverse[leaving])
			s.basis[row].gbps = max(0, s.basis[row].gbps-c*step)
		}
	}
	s.basis[leaving] = flow{t, step}
}
