package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
)

// The paths that are not the topology's.
const (
	betweenHosts = "between hosts"
	withinHost   = "within a host"
	withinGPU    = "within a GPU"
)

func slowerFirst(a, b Link) int { return cmp.Compare(a.GBps, b.GBps) }

// judge compares each link for one kind of memory with those like it, and adds it to the report.
func (e *exam) judge(links []Link) {
	byPath := map[string][]Link{}
	for _, l := range links {
		byPath[l.Path] = append(byPath[l.Path], l)
	}
	for _, path := range slices.Sorted(maps.Keys(byPath)) {
		e.judgeAlike(byPath[path])
		e.report.Links = append(e.report.Links, byPath[path]...)
	}
}

func (e *exam) judgeAlike(links []Link) {
	c, ranked := e.check("links"), slices.SortedFunc(slices.Values(links), slowerFirst)
	// The upper quartile, since one slow host of three slows most links.
	usual := ranked[len(ranked)-1-len(ranked)/4]
	kind := usual.Memory + " memory " + usual.Path
	level, share, remedy := Fault, 0.5, "Act on the p2p, pcie and acs findings, and see `nvidia-smi nvlink -s`."
	switch usual.Path {
	case betweenHosts:
		remedy = "Check the cable, the switch port and the speed that the NIC has agreed (ethtool, ibstat), any traffic shaping (tc qdisc), and other traffic there."
		e.checkLineRate(c, usual)
	case withinHost, withinGPU: // these vary with what else runs
		level, share, remedy = Warning, 0.25, "See whether the ranks share a core, lie on distant NUMA nodes or meet other load."
	}
	for i := range links {
		links[i].Slow = links[i].GBps < share*usual.GBps
	}
	if ranked[0].GBps >= share*usual.GBps {
		c.ok("%s: %s at %s to %s", kind, Count(len(links), "link"), rate(ranked[0].GBps), rate(ranked[len(ranked)-1].GBps))
	}
	for _, b := range blame(links) {
		fastest := slices.MaxFunc(b.links, slowerFirst)
		c.say(level, fmt.Sprintf("%s slow: at most %s over %s, where others for %s carry %s over %s",
			b.subject, rate(fastest.GBps), fastest.Transport, kind, rate(usual.GBps), usual.Transport), remedy)
	}
}

// checkLineRate notices when all links are slow. It does not know which NIC they take,
// so it goes by the slowest that they might.
func (e *exam) checkLineRate(c check, usual Link) {
	rdma, line, name := usual.Transport == "ib", math.Inf(1), ""
	for _, nic := range e.machine.NICs {
		if nic.RDMA == rdma && nic.PCIe != nil && !nic.Uplink.Assumed && nic.GBps < line {
			line, name = nic.GBps, nic.String()
		}
	}
	share := map[bool]float64{true: 0.25, false: 0.1}[rdma]
	if name != "" && usual.GBps < share*line {
		c.say(Warning, fmt.Sprintf("links for %s memory between hosts carry only %s over %s, but %s can carry %s", usual.Memory, rate(usual.GBps), usual.Transport, name, rate(line)),
			"Look for a slow switch or uplink, an MTU that differs, or other traffic. NCCL_DEBUG=INFO shows which way a job's links take.")
	}
}

// An accusation is some slow links, and a subject with its verb that names them.
type accusation struct {
	subject string
	links   []Link
}

// blame names a host or a rank if it has several peers and all its links in one direction
// are slow. The other slow links are named one by one.
func blame(links []Link) (found []accusation) {
	rank := func(number int, host string) string { return fmt.Sprintf("rank %d (%s)", number, host) }
	named := make([]bool, len(links))
	for _, ends := range []func(Link) (from, to string){
		func(l Link) (string, string) { return l.FromHost, l.ToHost },
		func(l Link) (string, string) { return rank(l.From, l.FromHost), rank(l.To, l.ToHost) },
	} {
		// By end, and then by the far end: indexes into links, for those that leave and those that arrive.
		sides := map[string]*[2]map[string][]int{}
		for i, l := range links {
			from, to := ends(l)
			for side, end := range [][2]string{{from, to}, {to, from}} {
				if sides[end[0]] == nil {
					sides[end[0]] = &[2]map[string][]int{{}, {}}
				}
				sides[end[0]][side][end[1]] = append(sides[end[0]][side][end[1]], i)
			}
		}
		for _, end := range slices.Sorted(maps.Keys(sides)) {
			var a accusation
			for side, peers := range sides[end] {
				all := slices.Concat(slices.Collect(maps.Values(peers))...)
				if len(peers) < 2 || slices.ContainsFunc(all, func(i int) bool { return !links[i].Slow }) ||
					!slices.ContainsFunc(all, func(i int) bool { return !named[i] }) {
					continue
				}
				if a.subject != "" {
					a.subject += " and "
				}
				a.subject += []string{"from", "to"}[side]
				for _, i := range all {
					named[i], a.links = true, append(a.links, links[i])
				}
			}
			if a.links != nil {
				found = append(found, accusation{"every link " + a.subject + " " + end + " is", a.links})
			}
		}
	}
	var rest []Link
	for i, l := range links {
		if l.Slow && !named[i] {
			rest = append(rest, l)
		}
	}
	names := namesOf(rest, func(l Link) string { return "from " + rank(l.From, l.FromHost) + " to " + rank(l.To, l.ToHost) })
	switch {
	case len(rest) == 1:
		found = append(found, accusation{"the link " + names[0] + " is", rest})
	case len(rest) > 1:
		found = append(found, accusation{"the links " + some(names) + " are", rest})
	}
	return found
}
