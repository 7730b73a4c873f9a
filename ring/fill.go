package ring

import (
	"math"
	"math/rand/v2"
	"slices"
)

// A filler fits tours of one rate into the lanes. It adds tours by depth-first
// search until none fits, then again and again takes a few out and refills,
// keeping each result that is no worse. Its random choices have a fixed seed.
type filler struct {
	p     *problem
	rng   *rand.Rand
	steps int       // arcs examined so far
	room  []float64 // by lane, in rings
	noise float64   // how far choices stray from the nearest and emptiest arc

	// The tour being searched for.
	path    tour
	visited []bool
	goal    int // the GPU it must end at
	giveUp  int // in steps
	choices [][]choice
}

type choice struct {
	arc   *arc
	merit float64
}

func newFiller(p *problem) *filler {
	n := len(p.next)
	return &filler{
		p: p, rng: rand.New(rand.NewPCG(1, 1)), //nolint:gosec // repeatable on purpose
		room: make([]float64, len(p.capacity)), visited: make([]bool, n), choices: make([][]choice, n+1),
	}
}

// fill returns up to t.rings tours, starting from as much of hint as fits.
func (f *filler) fill(t target, hint []flow, steps int) []tour {
	for lane, gbps := range f.p.capacity {
		f.room[lane] = gbps / t.rate * (1 + epsilon)
	}
	var tours []tour
	for _, h := range hint {
		for range int(h.gbps/t.rate + 1e-3) {
			if len(tours) < t.rings && f.claim(h.tour) {
				tours = append(tours, h.tour)
			}
		}
	}
	end := f.steps + steps
	f.noise = 0
	tours = f.topUp(tours, t.rings, hint)
	for len(tours) < t.rings && f.steps < end {
		f.noise = f.rng.Float64()
		f.rng.Shuffle(len(tours), func(i, j int) { tours[i], tours[j] = tours[j], tours[i] })
		kept := max(0, len(tours)-1-f.rng.IntN(4))
		f.adjust(tours[kept:], +1)
		refilled := f.topUp(slices.Clone(tours[:kept]), t.rings, hint)
		if len(refilled) >= len(tours) {
			tours = refilled
			continue
		}
		f.adjust(refilled[kept:], +1)
		f.adjust(tours[kept:], -1)
	}
	return tours
}

// topUp adds tours until there are enough or none is found.
func (f *filler) topUp(tours []tour, enough int, hint []flow) []tour {
	// Hinted tours waste no scarce lane, but always taking them would find nothing new.
	if f.noise < 0.5 {
		for _, i := range f.rng.Perm(len(hint)) {
			if len(tours) < enough && f.claim(hint[i].tour) {
				tours = append(tours, hint[i].tour)
			}
		}
	}
	for len(tours) < enough && f.findTour() {
		tours = append(tours, slices.Clone(f.path))
	}
	return tours
}

func (f *filler) shift(a *arc, sign float64) {
	for _, s := range a.loads {
		f.room[s.lane] += sign * s.amount
	}
}

// adjust frees the room of tours (+1) or takes it (-1).
func (f *filler) adjust(tours []tour, sign float64) {
	for _, t := range tours {
		for _, a := range t {
			f.shift(a, sign)
		}
	}
}

// claim takes the room for all the arcs, or for none.
func (f *filler) claim(arcs tour) bool {
	for i, a := range arcs {
		if f.fits(a) < 1 {
			f.adjust([]tour{arcs[:i]}, +1)
			return false
		}
		f.shift(a, -1)
	}
	return true
}

// fits returns how many more times there is room for an arc.
func (f *filler) fits(a *arc) float64 {
	f.steps++
	times := math.MaxFloat64
	for _, s := range a.loads {
		if t := f.room[s.lane] / s.amount; t < times {
			times = t
		}
	}
	return times
}

// merit prefers near arcs, and among those the emptier.
func (f *filler) merit(a *arc, times float64) float64 {
	merit := times/(times+4) - float64(a.distance)
	if f.noise > 0 {
		merit += f.noise * f.rng.Float64()
	}
	return merit
}

// findTour leaves a tour in f.path and takes its room, or reports failure.
func (f *filler) findTour() bool {
	n := len(f.p.next)
	f.path = f.path[:0]
	if !f.p.multiHost() {
		return f.connect(0, 0, n-1)
	}
	// Both gates come first: finding the way out blocked at the last GPU would
	// backtrack through every order of the others.
	in := f.takeGate(f.p.entries, func(*arc) bool { return true })
	if in == nil {
		return false
	}
	out := f.takeGate(f.p.exits, func(a *arc) bool {
		return (a.from != in.to || n == 1) && (a.nic == in.nic || !f.p.sameNIC)
	})
	if out != nil {
		f.path = append(f.path, in)
		if n == 1 || f.connect(in.to, out.from, n-2) {
			f.path = append(f.path, out)
			return true
		}
		f.shift(out, +1)
	}
	f.shift(in, +1)
	return false
}

// takeGate takes the room of the best allowed arc to or from the network. Now
// and then it considers far arcs like near ones, as the nearest may lead nowhere.
func (f *filler) takeGate(arcs []*arc, allowed func(*arc) bool) *arc {
	var best choice
	anywhere := f.noise > 0.8
	for _, a := range arcs {
		if best.arc != nil && a.distance > best.arc.distance && !anywhere {
			break
		}
		if !allowed(a) {
			continue
		}
		if times := f.fits(a); times >= 1 {
			merit := f.merit(a, times)
			if anywhere {
				merit += float64(a.distance)
			}
			if best.arc == nil || merit > best.merit {
				best = choice{a, merit}
			}
		}
	}
	if best.arc != nil {
		f.shift(best.arc, -1)
	}
	return best.arc
}

// connect searches for a path from first to goal through the left other GPUs. It
// gives up early: a fresh start does better than deep backtracking.
func (f *filler) connect(first, goal, left int) bool {
	const backtrackSteps = 1500
	clear(f.visited)
	f.visited[first], f.visited[goal] = true, true
	f.goal, f.giveUp = goal, f.steps+2*left*left+backtrackSteps
	return f.extend(first, left)
}

// extend continues the path from a GPU through the left unvisited ones to the goal.
func (f *filler) extend(from, left int) bool {
	f.steps++
	choices := f.choices[left][:0]
	for _, a := range f.p.next[from] {
		if left == 0 && a.to != f.goal || left > 0 && f.visited[a.to] {
			continue
		}
		if times := f.fits(a); times >= 1 {
			choices = append(choices, choice{a, f.merit(a, times)})
		}
	}
	f.choices[left] = choices
	for len(choices) > 0 && f.steps < f.giveUp {
		best := 0
		for i, c := range choices {
			if c.merit > choices[best].merit {
				best = i
			}
		}
		a := choices[best].arc
		choices = slices.Delete(choices, best, best+1)
		f.shift(a, -1)
		f.path = append(f.path, a)
		f.visited[a.to] = true
		if left == 0 || f.extend(a.to, left-1) {
			return true
		}
		f.visited[a.to] = false
		f.path = f.path[:len(f.path)-1]
		f.shift(a, +1)
	}
	return false
}
