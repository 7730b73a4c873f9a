package main

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"path/filepath"
	"slices"

	"github.com/goccl/goccl/bench/internal/pairwise"
)

// How a cell's calls are made.
const (
	blocking = "blocking"
	queued   = "queued"
	grouped  = "grouped"
)

var callStyles = []string{blocking, queued, grouped}

// bandEdges cut sizes into the levels of their factor.
var bandEdges = []int{8, 128, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20}

// A job is the factors that take a start of goccl to change.
type job struct {
	Device    bool   `json:"device"`
	Alloc     bool   `json:"alloc"`
	Transport string `json:"transport"`
	Processes bool   `json:"processes"`
	Ranks     int    `json:"ranks"`
}

// A cell is one combination of the sweep's factors.
type cell struct {
	ID string `json:"id"`
	job
	Call string `json:"call"`

	step step
	band band
}

// A band is the sizes above from and below to.
type band struct{ from, to int }

func (o *options) bands() (bands []band) {
	for i := range len(bandEdges) - 1 {
		b := band{max(bandEdges[i], int(o.first)), min(bandEdges[i+1], int(o.last))}
		if i == len(bandEdges)-2 {
			b.to = int(o.last)
		}
		if b.from < b.to {
			bands = append(bands, b)
		}
	}
	return bands
}

func (o *options) sweepTransports() []string {
	if o.transport != "" {
		return []string{o.transport}
	}
	if nics, _ := filepath.Glob("/sys/class/infiniband/*"); len(nics) > 0 {
		return []string{"p2p", "shm", "tcp", "ib"}
	}
	return []string{"p2p", "shm", "tcp"}
}

// sample returns cells on one kind of memory that hold every possible pair of
// levels. It first picks few jobs, since starting one costs more than most cells.
func (o *options) sample(device bool) []*cell {
	random := rand.New(rand.NewPCG(o.seed, uint64(digit(device))))
	transports, bands := o.sweepTransports(), o.bands()
	jobOf := func(row []int) job { return job{device, row[0] == 1, transports[row[1]], row[2] == 1, o.ranks[row[3]]} }
	cellOf := func(row []int) *cell {
		return &cell{job: jobOf(row), Call: callStyles[row[4]], band: bands[row[5]], step: step{
			collective: o.collectives[row[6]], typ: stepTypes[row[7]], offset: row[8],
			flags: []string{flagOutOfPlace, flagInPlace}[row[9]] + []string{"", flagRewrite}[row[10]],
		}}
	}
	shuffled := func(rows [][]int, impossible func([]int) bool) [][]int {
		rows = slices.DeleteFunc(rows, impossible)
		random.Shuffle(len(rows), func(i, j int) { rows[i], rows[j] = rows[j], rows[i] })
		return rows
	}
	jobs := pairwise.Cover(shuffled(pairwise.Product([][]int{nil}, 2, len(transports), 2, len(o.ranks)), func(row []int) bool {
		j := jobOf(row)
		return !device && j.Transport == "p2p" && j.Processes
	}))
	rows := shuffled(pairwise.Product(jobs, len(callStyles), len(bands), len(o.collectives), len(stepTypes), 2, 2, 2), func(row []int) bool {
		return row[9] == 1 && operation(o.collectives[row[6]]).NeverInPlace
	})
	// The largest sizes take most of the time, so they get few ranks where that does as well.
	cost := func(row []int) int { return digit(row[5] == len(bands)-1) * o.ranks[row[3]] }
	slices.SortStableFunc(rows, func(a, b []int) int { return cmp.Compare(cost(a), cost(b)) })

	rows = pairwise.Cover(rows)
	slices.SortFunc(rows, slices.Compare)
	var cells []*cell
	for i, row := range rows {
		c := cellOf(row)
		c.ID = fmt.Sprintf("%c%d", "hd"[digit(device)], i+1)
		cells = append(cells, c)
	}
	o.drawSizes(cells, bands, random)
	return cells
}

// drawSizes draws each cell's size from its band, but gives each end of the range to a cell that can come near it.
func (o *options) drawSizes(cells []*cell, bands []band, random *rand.Rand) {
	shares := map[*cell]float64{}
	for _, c := range cells {
		c.setCalls()
		shares[c] = random.Float64()
	}
	for share, b := range []band{bands[0], bands[len(bands)-1]} {
		if in := slices.DeleteFunc(slices.Clone(cells), func(c *cell) bool { return c.band != b }); len(in) > 0 {
			shares[slices.MinFunc(in, func(a, b *cell) int {
				return cmp.Or(cmp.Compare(a.step.calls, b.step.calls), cmp.Compare(a.Ranks, b.Ranks), cmp.Compare(a.unit(), b.unit()))
			})] = float64(share)
		}
	}
	for _, c := range cells {
		from, to := float64(c.band.from), float64(max(min(c.band.to, int(o.last)/c.step.calls), c.band.from)-1)
		count := max(int(from*math.Pow(to/from, shares[c]))/c.unit(), 1)
		for count*c.unit() < c.band.from || bits.OnesCount(uint(count*c.unit())) == 1 {
			count++
		}
		c.step.bytes = count * c.unit()
		c.step.iterations = o.forJob(c.job).iterations(c.Ranks, c.step.bytes, c.step.calls)
	}
}

// unit returns the bytes by which the size must divide.
func (c *cell) unit() int { return c.step.typ.Size() * operation(c.step.collective).Parts(c.Ranks) }

func (c *cell) setCalls() {
	several := 8
	if c.band.from >= 1<<20 {
		several = 2
	}
	switch {
	case c.Call == blocking:
		c.step.calls, c.step.flags = 1, c.step.flags+flagBlocking
	case c.Call == queued && c.Device:
		c.step.calls, c.step.flags = 1, c.step.flags+flagQueued
	case c.Call == queued || c.Device:
		c.step.calls, c.step.flags = several, c.step.flags+flagQueued
	default:
		c.step.calls, c.step.flags = several, c.step.flags+flagBlocking
	}
}

// forJob returns the options of a comparison that would start such a job.
func (o *options) forJob(j job) *options {
	copied := *o
	copied.gpu, copied.transport, copied.procs = j.Device, j.Transport, j.Processes
	return &copied
}
