package main

import (
	"math"
	"slices"
)

// fastest stands for whichever peer is quickest in a row.
const fastest = "fastest peer"

// A comparison is the results for one rank count.
type comparison struct {
	Memory     string       `json:"memory"` // host or device
	Ranks      int          `json:"ranks"`
	Processes  bool         `json:"processes"`
	Transport  string       `json:"transport"`
	Rewrite    bool         `json:"rewrite"`
	Rounds     int          `json:"rounds"`
	Batches    int          `json:"batches"`
	Contenders []*contender `json:"contenders"`
	Rows       []row        `json:"rows"`
	Means      []mean       `json:"geometric_means"`
	Floor      *floor       `json:"memory_floor,omitempty"`
}

// A row's maps are by contender, and lack those that have no sample.
type row struct {
	point
	Iterations int                  `json:"iterations"`
	Samples    map[string][]float64 `json:"samples_us"`
	Medians    map[string]float64   `json:"median_us"` // also for the fastest peer
	Ratios     map[string]float64   `json:"ratio"`     // the fastest peer's time over goccl's
}

// A mean is the geometric mean over sizes of a peer's time over goccl's.
type mean struct {
	Of         string  `json:"of"`
	Against    string  `json:"against"`
	Waited     bool    `json:"waited"`
	Sizes      int     `json:"sizes"` // at which both have both placements
	OutOfPlace float64 `json:"out_of_place"`
	InPlace    float64 `json:"in_place"`
	Both       float64 `json:"both"`
}

// A floor is the least time in which one GPU can read every input and write every output.
type floor struct {
	CopyRate float64 `json:"copy_gb_per_s"` // read plus written
	Bytes    int     `json:"bytes"`
	Time     float64 `json:"us"`
	// Shares is the floor over each contender's queued time, out of place and in place.
	Shares map[string][2]float64 `json:"shares"`
}

func (o *options) summarize(contenders []*contender, steps []step, ranks int) *comparison {
	c := &comparison{
		Memory: "host", Ranks: ranks, Processes: !o.gpu || o.procs, Transport: o.transport,
		Rewrite: o.rewrite, Rounds: o.rounds, Batches: o.batches, Contenders: contenders,
	}
	for waited := range 1 + digit(o.gpu) {
		from := len(c.Rows)
		for _, s := range steps {
			for _, inPlace := range []bool{false, true} {
				c.Rows = append(c.Rows, newRow(contenders, point{s.bytes, inPlace, waited == 1}, s.iterations))
			}
		}
		for _, own := range c.names(false) {
			for _, against := range append([]string{fastest}, c.names(true)...) {
				if m := newMean(c.Rows[from:], own, against); m.Sizes > 0 {
					c.Means = append(c.Means, m)
				}
			}
		}
	}
	if o.gpu {
		c.Memory = "device"
		c.Floor = c.newFloor(c.Rows[2*len(steps)-2], c.Rows[2*len(steps)-1])
	}
	return c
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

func newRow(contenders []*contender, p point, iterations int) row {
	r := row{p, iterations, map[string][]float64{}, map[string]float64{}, map[string]float64{}}
	for _, c := range contenders {
		if len(c.samples[p]) == 0 {
			continue
		}
		r.Samples[c.Name], r.Medians[c.Name] = c.samples[p], median(c.samples[p])
		if best, known := r.Medians[fastest]; c.Peer && (!known || r.Medians[c.Name] < best) {
			r.Medians[fastest] = r.Medians[c.Name]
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

// newMean takes rows in pairs: out of place, then in place.
func newMean(rows []row, of, against string) mean {
	m := mean{Of: of, Against: against, Waited: rows[0].Waited}
	var outLogs, inLogs float64
	for pair := range slices.Chunk(rows, 2) {
		out, haveOut := pair[0].ratio(of, against)
		in, haveIn := pair[1].ratio(of, against)
		if haveOut && haveIn {
			m.Sizes, outLogs, inLogs = m.Sizes+1, outLogs+math.Log(out), inLogs+math.Log(in)
		}
	}
	m.OutOfPlace, m.InPlace = math.Exp(outLogs/float64(m.Sizes)), math.Exp(inLogs/float64(m.Sizes))
	m.Both = math.Sqrt(m.OutOfPlace * m.InPlace)
	return m
}

// newFloor returns nil if no copy was timed.
func (c *comparison) newFloor(out, in row) *floor {
	var rates []float64
	for _, contender := range c.Contenders {
		rates = append(rates, contender.copyRates...)
	}
	if len(rates) == 0 {
		return nil
	}
	rate := slices.Max(rates)
	f := &floor{CopyRate: rate / 1e9, Bytes: out.Bytes, Time: 2e6 * float64(c.Ranks*out.Bytes) / rate, Shares: map[string][2]float64{}}
	for name := range in.Samples {
		if out.Medians[name] > 0 {
			f.Shares[name] = [2]float64{f.Time / out.Medians[name], f.Time / in.Medians[name]}
		}
	}
	return f
}
