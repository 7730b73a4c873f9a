package control

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/goccl/goccl/internal/control/pb"
)

// maxAddrs is how many of a rank's best addresses the roster keeps.
const maxAddrs = 16

// confined reports whether the address itself shows that the job is on one host. A host
// name that resolves to loopback does not: other hosts may resolve it differently.
func (c *Config) confined() bool {
	host, _, _ := net.SplitHostPort(c.Address)
	ip, _ := netip.ParseAddr(host)
	return c.Size == 1 || c.Address == "" || ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

// meetingPoint is where the other ranks find rank 0.
func (p *Plane) meetingPoint() endpoint {
	if p.cfg.Address == "" {
		return endpoint{"unix", p.dialer.keys.socket}
	}
	return endpoint{"tcp", p.cfg.Address}
}

// outsideAddrs lists the addresses at which other hosts might reach this one.
func (c *Config) outsideAddrs() ([][]byte, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	var found [][]byte
	for _, nic := range interfaces {
		if nic.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, err := nic.Addrs()
		if err != nil {
			return nil, fmt.Errorf("list the addresses of %s: %w", nic.Name, err)
		}
		for _, a := range addrs {
			prefix, _ := netip.ParsePrefix(a.String())
			ip := prefix.Addr()
			// An IPv6 link-local address needs a zone, which means nothing on another host.
			usable := ip.IsGlobalUnicast() || ip.Is4() && ip.IsLinkLocalUnicast()
			if usable && (c.Interface == nil || c.Interface(nic.Name, ip)) {
				found = append(found, ip.AsSlice())
			}
		}
	}
	return found, nil
}

// route returns the two ends of a connection that leaves the host, or else nil.
func route(conn net.Conn) (local, remote []byte) {
	from, _ := netip.ParseAddrPort(conn.LocalAddr().String())
	to, _ := netip.ParseAddrPort(conn.RemoteAddr().String())
	if !to.IsValid() || to.Addr().IsLoopback() || to.Addr() == from.Addr() {
		return nil, nil
	}
	return from.Addr().AsSlice(), to.Addr().AsSlice()
}

// prefer moves the addresses that are known to work to the front.
func prefer(addrs [][]byte, proven map[string]bool) [][]byte {
	var first, rest [][]byte
	for _, a := range addrs {
		if proven[string(a)] {
			first = append(first, a)
		} else {
			rest = append(rest, a)
		}
	}
	return append(first, rest...)
}

func validMember(m *pb.Member) bool {
	const maxName = 64
	malformed := func(a []byte) bool { return len(a) != net.IPv4len && len(a) != net.IPv6len }
	notBase32 := func(r rune) bool { return (r < 'A' || r > 'Z') && (r < '2' || r > '7') }
	name := m.GetName()
	return name != "" && len(name) <= maxName && !strings.ContainsFunc(name, notBase32) &&
		m.GetPort() <= math.MaxUint16 && len(m.GetCard()) <= MaxCard && !slices.ContainsFunc(m.GetAddrs(), malformed)
}

func (p *Plane) addrsOf(rank int) []netip.Addr {
	if p.roster.GetOneHost() {
		return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
	}
	var addrs []netip.Addr
	for _, a := range p.roster.GetMembers()[rank].GetAddrs() {
		ip, _ := netip.AddrFromSlice(a)
		addrs = append(addrs, ip)
	}
	return addrs
}

// endpointsOf lists the ways to reach a rank's overlay server, best first.
func (p *Plane) endpointsOf(rank int) []endpoint {
	m := p.roster.GetMembers()[rank]
	if p.roster.GetOneHost() {
		return []endpoint{{"unix", socketName(m.GetName())}}
	}
	var endpoints []endpoint
	for _, ip := range p.addrsOf(rank) {
		endpoints = append(endpoints, endpoint{"tcp", net.JoinHostPort(ip.String(), fmt.Sprint(m.GetPort()))})
	}
	return endpoints
}
