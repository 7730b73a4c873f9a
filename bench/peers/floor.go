package main

import (
	"fmt"
	"io"
	"slices"

	"github.com/goccl/goccl/bench/internal/size"
)

// The kinds of floor, and the rates that goccl's driver measures for them.
const (
	memoryFloor = "memory"
	copyRate    = "copy" // read plus written

	pcieFloor = "pcie"
	upRate    = "up" // from the device to the host
	downRate  = "down"
	bothRate  = "both" // each way, while both are busy

	pcieFrom = 16 << 20 // bytes
)

// floors are the least times that the hardware allows for the largest calls.
type floors struct {
	Kind  string             `json:"kind"`
	Rates map[string]float64 `json:"gb_per_s"`
	Rows  []floor            `json:"rows"`
}

type floor struct {
	point
	Time   float64            `json:"us"`
	Shares map[string]float64 `json:"shares"` // the floor over each contender's time
}

func (o *options) floorKind() string {
	switch {
	case o.transport != "p2p" && o.transport != "shm":
		return ""
	case o.gpu && o.transport == "shm":
		return pcieFloor
	}
	return memoryFloor
}

// traffic returns what all n ranks together must move, in units of a call's larger buffer:
// the bytes read plus written in memory, and those that go up to host memory and down from it
// if ranks can share nothing else. What several ranks need is read, and goes up, only once.
func traffic(p point, n float64) (memory, up, down float64) {
	kept := float64(digit(p.InPlace)) // a rank's own data needs no copy
	switch p.Collective {
	case "allgather", "broadcast":
		return 1 + n - kept, 1, n - 1
	case "reducescatter", "reduce":
		return n + 1, n - 1, n - 1
	case "alltoall":
		return 2 * n, n - 1, n - 1
	case "sendrecv":
		return 2 * n, n, n
	case "gather", "scatter":
		return 2 * (n - kept) / n, (n - 1) / n, (n - 1) / n
	}
	return 2 * n, n, 2 * (n - 1)
}

// time returns microseconds.
func (f *floors) time(p point, ranks int) float64 {
	memory, up, down := traffic(p, float64(ranks))
	perByte := memory / f.Rates[copyRate]
	if f.Kind == pcieFloor {
		both := min(up, down)
		perByte = both/f.Rates[bothRate] + (up-both)/f.Rates[upRate] + (down-both)/f.Rates[downRate]
	}
	return float64(p.Bytes) * perByte / 1e3
}

// floorsFrom returns nil if no rate was measured.
func floorsFrom(contenders ...*contender) *floors {
	f := &floors{Kind: memoryFloor, Rates: map[string]float64{}}
	for _, contender := range contenders {
		for name, rate := range contender.rates {
			f.Rates[name] = max(f.Rates[name], rate/1e9)
		}
	}
	if f.Rates[bothRate] > 0 {
		f.Kind = pcieFloor
	} else if f.Rates[copyRate] == 0 {
		return nil
	}
	return f
}

func (c *comparison) newFloors() *floors {
	f := floorsFrom(c.Contenders...)
	if f == nil {
		return nil
	}
	for _, collective := range c.Collectives {
		pairs := c.pairs(collective, c.waitingModes()[0])
		for i, p := range pairs {
			if collective == groupName || i < len(pairs)-1 && (f.Kind != pcieFloor || p.out.Bytes < pcieFrom) {
				continue
			}
			f.add(p.out, c.Ranks)
			if p.in.InPlace {
				f.add(p.in, c.Ranks)
			}
		}
	}
	return f
}

func (f *floors) add(r row, ranks int) {
	least := floor{r.point, f.time(r.point, ranks), map[string]float64{}}
	for name := range r.Medians {
		least.Shares[name] = least.Time / r.Medians[name]
	}
	f.Rows = append(f.Rows, least)
}

func (f *floors) String() string {
	if f.Kind == pcieFloor {
		return fmt.Sprintf("Pinned copies move %s GB/s up, %s down, and %s each way at once.",
			figure(f.Rates[upRate]), figure(f.Rates[downRate]), figure(f.Rates[bothRate]))
	}
	return fmt.Sprintf("A copy moves %s GB/s, read plus written.", figure(f.Rates[copyRate]))
}

func (c *comparison) writeFloors(w io.Writer, collective string) {
	if c.Floors == nil {
		return
	}
	for _, f := range c.Floors.Rows {
		if f.Collective != collective {
			continue
		}
		fmt.Fprintf(w, "%s floor at %v %s: %s us", c.Floors.Kind, size.Bytes(f.Bytes), placement(f.InPlace), figure(f.Time))
		for _, name := range slices.Concat(c.names(false), c.names(true)) {
			if share, ok := f.Shares[name]; ok {
				fmt.Fprintf(w, ", %s %.1f%%", name, 100*share)
			}
		}
		fmt.Fprintln(w)
	}
}

func placement(inPlace bool) string {
	if inPlace {
		return "in place"
	}
	return "out of place"
}
