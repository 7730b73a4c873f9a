package planner

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/topo"
)

// A seat is a rank's place in its host's list of ranks. Layouts speak of seats,
// so one serves every host that is wired alike.

const (
	// maxShards bounds a hierarchy, whose size is shards times hosts.
	maxShards = 16
	// socketShards is the most ranks without a GPU that share a host's NICs.
	socketShards = 8
)

// Seat is where a rank's memory lies.
type Seat struct {
	GPU  string // bus id; empty for host memory, or if the GPU's links are unknown
	NUMA int    // -1 if the rank is on no one node
}

// View is what one rank sees of its host.
type View struct {
	XML string
	Seat
}

// Sketch is a host as all its ranks together see it.
type Sketch struct {
	XML   string
	Seats []Seat
	Rules
	Networked bool // the job has other hosts
}

// Tour is a host's part of a ring.
type Tour struct {
	Seats   []int
	In, Out int // indices of NICs, or -1
}

// Layout is a sketch and the ways through it. One rank works it out and the rest
// get its exported fields, since the search for rings may round differently on
// another processor.
type Layout struct {
	Sketch
	Rings []Tour
	// Chains are the host's parts of the trees. With other hosts, each starts
	// nearest a NIC. There are none where a binary tree inside the host is better.
	Chains [][]int
	// Owners carry shards over the network.
	Owners []int

	machine *topo.Machine // nil for a plain host
	gpus    []*topo.GPU   // by seat; nil unless all are known
}

// NewLayout fuses the views of a host's ranks, given by seat. It also returns
// the whole machine, with the GPUs that no rank uses. Call Search to finish it.
func NewLayout(views []View, rules Rules, networked bool) (*Layout, *topo.Machine, error) {
	var machines []*topo.Machine
	l := &Layout{Rules: rules, Networked: networked}
	seen := map[string]bool{}
	for _, v := range views {
		if l.Seats = append(l.Seats, v.Seat); seen[v.XML] {
			continue
		}
		seen[v.XML] = true
		m, err := topo.Parse("of a rank", []byte(v.XML), rules.Options())
		if err != nil {
			return nil, nil, err
		}
		machines = append(machines, m)
	}
	whole := topo.Fuse(machines[0], machines[1:]...)
	var devs []int
	for _, g := range seated(whole, l.Seats) {
		devs = append(devs, g.Dev)
	}
	slices.Sort(devs)
	used, err := whole.Restrict(slices.Compact(devs)...)
	if err != nil {
		return nil, nil, err
	}
	l.XML = string(used.XML())
	return l, whole, l.Open()
}

func seated(m *topo.Machine, seats []Seat) []*topo.GPU {
	gpus := make([]*topo.GPU, len(seats))
	for i, seat := range seats {
		if gpus[i] = m.GPUByBusID(seat.GPU); gpus[i] == nil {
			return nil
		}
	}
	return gpus
}

// Open readies a layout of which only the exported fields are set.
func (l *Layout) Open() (err error) {
	if l.machine, err = topo.Parse("of a host", []byte(l.XML), l.Options()); err == nil {
		l.gpus = seated(l.machine, l.Seats)
	}
	return err
}

// Kind is equal for hosts that can share a layout.
func (l *Layout) Kind() []byte {
	text := fmt.Appendln(nil, l.machine.Outline(), l.Rules)
	for i, seat := range l.Seats {
		if text = fmt.Append(text, " ", seat.NUMA); l.gpus != nil {
			text = fmt.Append(text, "/", l.gpus[i].Index)
		}
	}
	sum := sha256.Sum256(text)
	return sum[:16]
}

// plainLayout is that of a host whose ranks are all equally near each other.
func plainLayout(seats int) *Layout {
	return &Layout{Seats: make([]Seat, seats), Rings: []Tour{{ring.Identity(seats), -1, -1}}}
}

// wired reports whether the host's ranks sit on GPUs with known links.
func (l *Layout) wired() bool { return l.gpus != nil }

// Search finds the rings, the chains and the owners.
func (l *Layout) Search() error {
	if !l.wired() {
		l.searchNUMA()
		return nil
	}
	inside, err := l.pack(false)
	if err != nil {
		return err
	}
	if l.Rings = inside; !l.Networked {
		if _, uniform := l.machine.Uniform(); !uniform && len(l.machine.GPUs) > 1 {
			for _, tour := range inside {
				l.Chains = append(l.Chains, tour.Seats)
			}
		}
		return nil
	}
	if len(l.machine.NICs) > 0 {
		if l.Rings, err = l.pack(true); err != nil {
			return err
		}
	}
	l.Owners = l.gateways()
	for i, seat := range l.Owners {
		l.Chains = append(l.Chains, startAt(inside[i%len(inside)].Seats, seat))
	}
	return nil
}

func (l *Layout) pack(multiHost bool) ([]Tour, error) {
	packing, err := ring.Pack(l.machine, ring.Options{MultiHost: multiHost, CrossNIC: ring.CrossNICSetting(int(l.CrossNIC))})
	if err != nil {
		return nil, err
	}
	tours := make([]Tour, len(packing.Rings))
	for i, r := range packing.Rings {
		if tours[i] = (Tour{In: -1, Out: -1}); multiHost {
			tours[i].In, tours[i].Out = r.In.Index, r.Out.Index
		}
		for _, g := range r.GPUs {
			for seat, on := range l.gpus {
				if on == g {
					tours[i].Seats = append(tours[i].Seats, seat)
				}
			}
		}
	}
	return tours, nil
}

// gateways returns, in the machine's order, a seat on each GPU that is the
// nearest to some NIC.
func (l *Layout) gateways() []int {
	m := l.machine
	nearest := map[*topo.NIC]*topo.GPU{}
	for _, g := range m.GPUs {
		for _, nic := range m.NearestNICs(g) {
			if rival := nearest[nic]; rival == nil || m.NICPath(g, nic).Type < m.NICPath(rival, nic).Type {
				nearest[nic] = g
			}
		}
	}
	var seats []int
	for _, g := range m.GPUs {
		if slices.ContainsFunc(m.NearestNICs(g), func(nic *topo.NIC) bool { return nearest[nic] == g }) {
			seats = append(seats, slices.Index(l.gpus, g))
		}
	}
	if seats == nil {
		return []int{0}
	}
	return seats[:min(len(seats), maxShards)]
}

// searchNUMA keeps each node's ranks together, and gives the shards to the ranks
// on the nodes of the NICs, a node at a time.
func (l *Layout) searchNUMA() {
	order := ring.Identity(len(l.Seats))
	if !l.Networked {
		l.Rings = []Tour{{order, -1, -1}}
		return
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(l.Seats[a].NUMA, l.Seats[b].NUMA) })
	hasNIC := map[int]bool{}
	for _, node := range l.machine.NUMANodes {
		for _, nic := range l.machine.BestNICs(node.Node) {
			hasNIC[nic.NUMA().Number] = true
		}
	}
	l.Owners = slices.DeleteFunc(slices.Clone(order), func(seat int) bool { return !hasNIC[l.Seats[seat].NUMA] })
	if len(l.Owners) == 0 {
		l.Owners = slices.Clone(order)
	}
	turn, taken := make([]int, len(order)), map[int]int{}
	for _, seat := range l.Owners {
		turn[seat] = taken[l.Seats[seat].NUMA]
		taken[l.Seats[seat].NUMA]++
	}
	slices.SortStableFunc(l.Owners, func(a, b int) int { return turn[a] - turn[b] })
	l.Owners = l.Owners[:min(len(l.Owners), socketShards)]
	order = startAt(order, l.Owners[0])
	// A chain through hundreds of ranks would take as many hops.
	if l.Rings = []Tour{{order, -1, -1}}; len(order) <= directOnOneHost {
		l.Chains = [][]int{order}
	}
}

func startAt(cycle []int, first int) []int {
	at := slices.Index(cycle, first)
	return slices.Concat(cycle[at:], cycle[:at])
}

// path returns the way between two seats, unless they share a GPU or it is unknown.
func (l *Layout) path(from, to int) (_ topo.Path, ok bool) {
	if !l.wired() || l.gpus[from] == l.gpus[to] {
		return topo.Path{}, false
	}
	return l.machine.GPUPath(l.gpus[from], l.gpus[to]), true
}

// Wiring is the layout of each of a job's hosts, in the order of Job.Hosts.
// Hosts of one kind share theirs. It is nil for one host of which nothing is known.
type Wiring []*Layout

// Distant says why two ranks' GPUs must not use p2p, or returns "".
func (w Wiring) Distant(j *Job, a, b int) string {
	if w == nil || j.places[a].host != j.places[b].host {
		return ""
	}
	l := w[j.places[a].host]
	path, ok := l.path(j.places[a].seat, j.places[b].seat)
	switch {
	case !ok || path.Direct:
		return ""
	case l.P2PLevel != topo.Auto && path.Type > l.P2PLevel:
		return fmt.Sprintf("the path between the GPUs is %v, beyond NCCL_P2P_LEVEL=%v", path.Type, l.P2PLevel)
	case !(j.Members[a].Transports & j.Members[b].Transports).Has(config.SHM):
		return "" // a default must not rule out the last fast transport
	}
	return fmt.Sprintf("the path between the GPUs is %v, where host memory serves better", path.Type)
}
