package planner

import (
	"cmp"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/topo"
)

// What each kind of link costs, beyond the bandwidth that the topology gives it.
const (
	nvlinkLatency = 1.5 * us
	pcieLatency   = 2.5 * us
	stagedLatency = 4 * us // through host memory
	rdmaLatency   = 6 * us
	socketLatency = 25 * us
	socketMessage = 2 * us

	// socketRate is what one core moves through sockets.
	socketRate = 3 * gb
	// socketPayload is TCP's share of a line.
	socketPayload = 0.94
	// pcieCrosstalk is the extra load on PCIe between GPUs when data does not
	// flow one way round a ring: requests then queue behind opposing payload.
	pcieCrosstalk = 1.1
	// These stand in for what a topology does not say.
	unknownLineRate = 1.25 * gb
	unknownPeerRate = 200 * gb
)

// Ports of plan.LinkRate. A link that the topology knows has a port of its own,
// since its wires account for what it shares.
const (
	localPort = iota
	networkPort
	firstOwnPort
)

// fabric prices the links between a job's ranks.
type fabric struct {
	*Job
	wiring Wiring
	device bool
}

// A wire is one direction of a link. Without a link, it is the host's interface.
type wire struct {
	link    *topo.Link
	forward bool
}

// A crossing is a wire, and how long a byte of a flow keeps it busy.
type crossing struct {
	wire
	perByte float64
}

func (f *fabric) remote(a, b int) bool { return f.places[a].host != f.places[b].host }

func (f *fabric) layout(rank int) *Layout { return f.wiring[f.places[rank].host] }

// path returns the way between the GPUs of two ranks on one host, if it is known
// and no network stands in for it.
func (f *fabric) path(a, b int) (_ topo.Path, ok bool) {
	if f.remote(a, b) || f.networked(a, b) {
		return topo.Path{}, false
	}
	return f.layout(a).path(f.places[a].seat, f.places[b].seat)
}

// ports returns the RDMA ports over which a rank reaches other hosts, or nil if
// it uses sockets.
func (f *fabric) ports(rank int) []*topo.NIC {
	if l := f.layout(rank); (f.rdma || f.allRDMA) && l.wired() {
		if nics := l.machine.NearestNICs(l.gpus[f.places[rank].seat]); len(nics) > 0 && nics[0].RDMA {
			return nics
		}
	}
	return nil
}

func (f *fabric) portPath(rank int, nic *topo.NIC) topo.Path {
	l := f.layout(rank)
	return l.machine.NICPath(l.gpus[f.places[rank].seat], nic)
}

// lineRate is what the host's fastest physical interface carries of TCP. Where it
// lists none, sockets are taken to run over an RDMA port.
func (l *Layout) lineRate() float64 {
	var ethernet, rdma float64
	for _, nic := range l.machine.NICs {
		if nic.RDMA {
			rdma = max(rdma, nic.GBps*gb)
		} else if nic.PCIe != nil || len(l.machine.NICs) == 1 {
			ethernet = max(ethernet, nic.GBps*gb)
		}
	}
	return socketPayload * cmp.Or(ethernet, rdma, unknownLineRate)
}

// socket prices a connection, over loopback or between machines.
func (f *fabric) socket(a, b int) plan.LinkRate {
	link := loopbackLink
	if f.remote(a, b) && f.Members[a].Machine != f.Members[b].Machine {
		rate := min(socketRate, f.layout(a).lineRate(), f.layout(b).lineRate())
		link = plan.LinkRate{Latency: socketLatency, Message: socketMessage, Bandwidth: rate}
	}
	link.Port = networkPort
	return link
}

// known prices a link that the topology describes.
func (f *fabric) known(a, b int) (link plan.LinkRate, ok bool) {
	link.Port = firstOwnPort + b
	if path, ok := f.path(a, b); ok {
		link.Latency, link.Bandwidth = pcieLatency, path.GBps*gb
		if !path.Direct {
			link.Latency = stagedLatency
		} else if path.Type == topo.NVL {
			link.Latency = nvlinkLatency
		}
		return link, true
	}
	if !f.remote(a, b) {
		return link, false
	}
	for _, nic := range f.ports(a) {
		path := f.portPath(a, nic)
		link.Latency, link.Bandwidth, ok = rdmaLatency, link.Bandwidth+float64(path.GBps*gb), true
		if !path.Direct {
			link.Latency += stagedLatency
		}
	}
	return link, ok
}

// crossings returns the wires of a rank's host that a flow occupies. A flow inside
// the host counts at its sender. Flows over RDMA use all of the rank's nearest
// ports, except that each ring has its own.
func (f *fabric) crossings(rank int, flow plan.Flow, ring bool) []crossing {
	if !f.remote(rank, flow.Peer) {
		path, ok := f.path(rank, flow.Peer)
		switch {
		case !ok || !flow.Out:
			return nil
		case ring || path.Type == topo.NVL && path.Direct:
			return appendCrossings(nil, path, 1)
		}
		return appendCrossings(nil, path, pcieCrosstalk)
	}
	l, ports := f.layout(rank), f.ports(rank)
	switch {
	case f.Members[rank].Machine == f.Members[flow.Peer].Machine:
		return nil
	case ports == nil && f.Expected(rank, flow.Peer, f.device) == config.IB:
		_, total := l.rdmaRates()
		return []crossing{{wire{nil, flow.Out}, 1 / total}}
	case ports == nil:
		return []crossing{{wire{nil, flow.Out}, 1 / l.lineRate()}}
	case ring && flow.Out:
		ports = []*topo.NIC{l.machine.NICs[dealt(l.Rings, flow.Channel).Out]}
	case ring:
		ports = []*topo.NIC{l.machine.NICs[dealt(l.Rings, flow.Channel).In]}
	}
	var all []crossing
	for _, nic := range ports {
		path := f.portPath(rank, nic)
		if !flow.Out {
			path = path.Reversed()
		}
		all = appendCrossings(all, path, 1/float64(len(ports)))
	}
	return all
}

func appendCrossings(all []crossing, path topo.Path, share float64) []crossing {
	for _, h := range path.Hops {
		all = append(all, crossing{wire{h.Link, h.From == h.Link.A}, share * h.Cost / (h.Link.GBps * gb)})
	}
	return all
}
