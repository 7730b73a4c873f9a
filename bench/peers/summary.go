package main

import (
	"math"
	"slices"
)

// These stand for whichever peer is quickest in a row: of all, and of those without an allocator of their own.
const (
	fastest      = "fastest peer"
	fastestPlain = "fastest on ordinary memory"
)

// A comparison is the results for one rank count.
type comparison struct {
	Memory      string       `json:"memory"` // host or device
	Ranks       int          `json:"ranks"`
	Processes   bool         `json:"processes"`
	MPS         bool         `json:"mps,omitempty"`
	Transport   string       `json:"transport"`
	Type        string       `json:"type"`
	Rewrite     bool         `json:"rewrite"`
	SMs         int          `json:"multiprocessors,omitempty"` // that a rank is held to
	Rounds      int          `json:"rounds"`
	Batches     int          `json:"batches"`
	Collectives []string     `json:"collectives"`
	Contenders  []*contender `json:"contenders"`
	Rows        []row        `json:"rows"`
	Means       []mean       `json:"geometric_means"`
	GroupCosts  []groupCost  `json:"group_costs,omitempty"`
	Floors      *floors      `json:"floors,omitempty"`
}

// A row's maps are by contender, and lack those that have no sample.
type row struct {
	point
	Iterations int                  `json:"iterations"`
	Samples    map[string][]float64 `json:"samples_us"`
	Medians    map[string]float64   `json:"median_us"` // also for the fastest peers
	Ratios     map[string]float64   `json:"ratio"`     // the fastest peer's time over goccl's
	Lacks      map[string]string    `json:"no_equivalent,omitempty"`
	Choices    map[string]*choice   `json:"choice,omitempty"`
}

// A pair is the rows of one size. The second is zero for a collective that is never in place.
type pair struct{ out, in row }

// A mean is the geometric mean over sizes of a peer's time over goccl's.
type mean struct {
	Collective string  `json:"collective"`
	Of         string  `json:"of"`
	Against    string  `json:"against"`
	Waited     bool    `json:"waited"`
	Sizes      int     `json:"sizes"`   // at which both have every placement
	Partial    bool    `json:"partial"` // some sizes are missing
	OutOfPlace float64 `json:"out_of_place"`
	InPlace    float64 `json:"in_place,omitempty"`
	Both       float64 `json:"both"`
	Least      float64 `json:"least"` // of any size and placement
	LeastAt    int     `json:"least_at_bytes"`
}

// A groupCost is a library's time for the group over its time for one AllReduce of as many bytes.
type groupCost struct {
	Of         string  `json:"of"`
	Waited     bool    `json:"waited"`
	OutOfPlace float64 `json:"out_of_place"`
	InPlace    float64 `json:"in_place"`
}

// summarize takes steps of one type and treatment of the input.
func (o *options) summarize(contenders []*contender, steps []step, ranks int) *comparison {
	c := &comparison{
		Memory: "host", Ranks: ranks, Processes: o.procs, MPS: o.underMPS(), Type: steps[0].typ.String(), Transport: o.transport,
		Rewrite: steps[0].has(flagRewrite), SMs: o.sms, Rounds: o.rounds, Batches: o.batches, Collectives: o.collectives, Contenders: contenders,
	}
	if o.gpu {
		c.Memory = "device"
	}
	for _, waited := range c.waitingModes() {
		for _, s := range steps {
			for _, inPlace := range s.placements() {
				c.Rows = append(c.Rows, newRow(contenders, s.point(inPlace, waited), s.iterations))
			}
		}
		for _, name := range c.Collectives {
			c.addMeans(name, waited)
		}
	}
	c.Floors = c.newFloors()
	return c
}

func (c *comparison) waitingModes() []bool {
	if c.Memory == "host" {
		return []bool{true}
	}
	return []bool{false, true}
}

func (c *comparison) pairs(collective string, waited bool) []pair {
	var pairs []pair
	for _, r := range c.Rows {
		switch {
		case r.Collective != collective || r.Waited != waited:
		case r.InPlace:
			pairs[len(pairs)-1].in = r
		default:
			pairs = append(pairs, pair{out: r})
		}
	}
	return pairs
}

func (c *comparison) addMeans(collective string, waited bool) {
	pairs := c.pairs(collective, waited)
	if collective == groupName {
		c.addGroupCosts(pairs[0], pairs[1])
		pairs = pairs[:1]
	}
	for _, own := range c.names(false) {
		for _, against := range c.rivals() {
			if m := newMean(pairs, own, against); m.Sizes > 0 {
				c.Means = append(c.Means, m)
			}
		}
	}
}

// addGroupCosts covers the libraries that got as far as the last of the four rows.
func (c *comparison) addGroupCosts(group, single pair) {
	for _, contender := range c.Contenders {
		if name := contender.Name; single.in.Medians[name] > 0 {
			out, in := group.out.Medians[name]/single.out.Medians[name], group.in.Medians[name]/single.in.Medians[name]
			c.GroupCosts = append(c.GroupCosts, groupCost{name, group.out.Waited, out, in})
		}
	}
}

func (c *comparison) names(peers bool) []string {
	var names []string
	for _, contender := range c.Contenders {
		if contender.Peer == peers {
			names = append(names, contender.Name)
		}
	}
	return names
}

// rivals returns the peers, after those stand-ins for the fastest that say something more.
func (c *comparison) rivals() (names []string) {
	peers := c.names(true)
	plain := len(slices.DeleteFunc(slices.Clone(c.Contenders), func(c *contender) bool { return !c.Peer || c.Allocates }))
	if len(peers) > 1 {
		names = append(names, fastest)
	}
	if plain > 1 && plain < len(peers) {
		names = append(names, fastestPlain)
	}
	return append(names, peers...)
}

func newRow(contenders []*contender, p point, iterations int) row {
	r := row{p, iterations, map[string][]float64{}, map[string]float64{}, map[string]float64{}, map[string]string{}, map[string]*choice{}}
	for _, c := range contenders {
		if why := c.lacks[p]; why != "" {
			r.Lacks[c.Name] = why
		}
		if len(c.samples[p]) == 0 {
			continue
		}
		if c.algorithms[p] != "" {
			r.Choices[c.Name] = newChoice(c, p)
		}
		r.Samples[c.Name], r.Medians[c.Name] = c.samples[p], median(c.samples[p])
		for title, competes := range map[string]bool{fastest: c.Peer, fastestPlain: c.Peer && !c.Allocates} {
			if best, known := r.Medians[title]; competes && (!known || r.Medians[c.Name] < best) {
				r.Medians[title] = r.Medians[c.Name]
			}
		}
	}
	for _, c := range contenders {
		if ratio, ok := r.ratio(c.Name, fastest); ok && !c.Peer {
			r.Ratios[c.Name] = ratio
		}
	}
	return r
}

func (r row) ratio(of, against string) (float64, bool) {
	return r.Medians[against] / r.Medians[of], r.Medians[against] > 0 && r.Medians[of] > 0
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func newMean(pairs []pair, of, against string) mean {
	first := pairs[0]
	m := mean{Collective: first.out.Collective, Of: of, Against: against, Waited: first.out.Waited}
	var outLogs, inLogs float64
	for _, p := range pairs {
		out, haveOut := p.out.ratio(of, against)
		in, haveIn := p.in.ratio(of, against)
		if haveOut && haveIn == p.in.InPlace {
			m.Sizes, outLogs, inLogs = m.Sizes+1, outLogs+math.Log(out), inLogs+math.Log(in)
			if haveIn {
				out = min(out, in)
			}
			if m.Sizes == 1 || out < m.Least {
				m.Least, m.LeastAt = out, p.out.Bytes
			}
		}
	}
	m.Partial, m.OutOfPlace = m.Sizes < len(pairs), math.Exp(outLogs/float64(m.Sizes))
	if m.Both = m.OutOfPlace; first.in.InPlace {
		m.InPlace = math.Exp(inLogs / float64(m.Sizes))
		m.Both = math.Sqrt(m.OutOfPlace * m.InPlace)
	}
	return m
}
