package ib

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/verbs"
)

const (
	// maxRails is more NICs than one rank can fill.
	maxRails = 4
	// maxSpares keeps a search that finds nothing within the time that a transport has.
	maxSpares = 6
	// maxPaths is the most pairs of GIDs that are tried between two ports.
	maxPaths = 8
)

// offer is what one end brings to a link.
type offer struct {
	Ports  []port
	Near   int  // the first ports are the nearest
	TCP    bool // the settings let a socket carry payload
	QPs    int
	Strict bool
}

// pairing is a port of the leading end and one of the other, by their places in the offers.
type pairing [2]int

// pairings returns those to stripe over, and those to try in turn if none of them works.
func pairings(lead, other offer) (stripes, spares []pairing) {
	for i, a := range lead.Ports {
		for j, b := range other.Ports {
			switch {
			case a.RoCE != b.RoCE:
			case i == j && i < min(lead.Near, other.Near, maxRails):
				stripes = append(stripes, pairing{i, j})
			default:
				spares = append(spares, pairing{i, j})
			}
		}
	}
	// A fabric may join only ports of the same name, so one end's best goes with its namesake.
	distance := func(p pairing) int {
		if lead.Ports[p[0]] == other.Ports[p[1]] && min(p[0], p[1]) == 0 {
			return 0
		}
		return p[0] + p[1]
	}
	slices.SortStableFunc(spares, func(a, b pairing) int { return distance(a) - distance(b) })
	return stripes, spares[:min(len(spares), maxSpares)]
}

// portState is how a port can be reached.
type portState struct {
	verbs.Port
	GIDs []verbs.GID
}

func addressOf(g verbs.GID) netip.Addr { return netip.AddrFrom16(g.Raw).Unmap() }

func (n *nic) state(p port, gidIndex int) (s portState, err error) {
	if s.Port, err = n.Port(p.Number); err != nil {
		return s, err
	}
	if !s.Active {
		return s, fmt.Errorf("%v is down", p)
	}
	if s.GIDs, err = n.GIDs(p.Number); err != nil {
		return s, err
	}
	if !p.RoCE {
		gidIndex = 0
	}
	if gidIndex < 0 {
		s.GIDs = ownGIDs(s.GIDs)
		return s, nil
	}
	var listed []string
	for _, g := range s.GIDs {
		if int(g.Index) == gidIndex {
			s.GIDs = []verbs.GID{g}
			return s, nil
		}
		listed = append(listed, fmt.Sprintf("%d is %v", g.Index, addressOf(g)))
	}
	return s, fmt.Errorf("%v has no GID at index %d (NCCL_IB_GID_INDEX): %q", p, gidIndex, listed)
}

// ownGIDs drops the addresses of other containers on the same device, if any remain.
func ownGIDs(gids []verbs.GID) []verbs.GID {
	addresses, _ := net.InterfaceAddrs() // without them, all are tried
	own := slices.DeleteFunc(slices.Clone(gids), func(g verbs.GID) bool {
		return !addressOf(g).IsLinkLocalUnicast() && !slices.ContainsFunc(addresses, func(a net.Addr) bool {
			prefix, ok := a.(*net.IPNet)
			return ok && prefix.IP.Equal(g.Raw[:])
		})
	})
	if slices.ContainsFunc(own, func(g verbs.GID) bool { return !addressOf(g).IsLinkLocalUnicast() }) {
		return own
	}
	return gids
}

// reach orders GIDs by how far they are likely to route.
func reach(g verbs.GID) int {
	switch address := addressOf(g); {
	case g.Type != verbs.RoCEv2:
		return 0
	case address.IsLinkLocalUnicast():
		return 1
	case address.Is6():
		return 2
	}
	return 3
}

// sharedBits counts the leading bits that two GIDs have in common.
func sharedBits(a, b verbs.GID) (n int) {
	for n < 128 && (a.Raw[n/8]^b.Raw[n/8])&(0x80>>(n%8)) == 0 {
		n++
	}
	return n
}

// paths returns the ways from our port to theirs, likeliest first. The two ends get
// the same ways in the same order.
func paths(p port, ours, theirs portState, leads bool, s config.RDMA) []verbs.Path {
	type ends struct{ ours, theirs verbs.GID }
	var all []ends
	for _, a := range ours.GIDs {
		for _, b := range theirs.GIDs {
			if a.Type == b.Type && addressOf(a).Is4() == addressOf(b).Is4() && reach(a) == reach(b) {
				all = append(all, ends{a, b})
			}
		}
	}
	indexes := func(e ends) uint32 {
		if leads {
			return e.ours.Index<<16 | e.theirs.Index
		}
		return e.theirs.Index<<16 | e.ours.Index
	}
	slices.SortFunc(all, func(a, b ends) int {
		return cmp.Or(reach(b.ours)-reach(a.ours), sharedBits(b.ours, b.theirs)-sharedBits(a.ours, a.theirs), cmp.Compare(indexes(a), indexes(b)))
	})
	var found []verbs.Path
	for _, e := range all[:min(len(all), maxPaths)] {
		const subnetBits = 64
		found = append(found, verbs.Path{
			Port: p.Number, MTU: min(ours.MTU, theirs.MTU), GIDIndex: int(e.ours.Index), PeerGID: e.theirs.Raw, PeerLID: theirs.LID,
			Global:    p.RoCE || ours.Global || theirs.Global || sharedBits(e.ours, e.theirs) < subnetBits,
			PKeyIndex: s.PKeyIndex, ServiceLevel: s.ServiceLevel, TrafficClass: s.TrafficClass, Timeout: s.Timeout, Retries: s.Retries,
		})
	}
	return found
}
