package control

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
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

// socketName places name in the abstract namespace, where nothing outlives a process.
func socketName(name string) string { return "@goccl-" + name }

// meetingPoint is where the other ranks find rank 0.
func (p *Plane) meetingPoint() endpoint {
	if p.cfg.Address == "" {
		return endpoint{"unix", socketName(p.dialer.keys.Label)}
	}
	if _, err := netip.ParseAddrPort(p.cfg.Address); err == nil || p.cfg.confined() {
		return endpoint{"tcp", p.cfg.Address}
	}
	return endpoint{"tcp" + string(p.cfg.Sockets.Family), p.cfg.Address}
}

// meetingPort returns the port of a checked Address.
func (c *Config) meetingPort() int {
	_, text, _ := net.SplitHostPort(c.Address)
	port, _ := strconv.Atoi(text)
	return port
}

// outsideAddrs lists the addresses at which other hosts might reach this one. Those of
// interfaces without a carrier, such as an idle docker0, come last.
func (c *Config) outsideAddrs() ([][]byte, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	var running, idle [][]byte
	var passedOver []string
	matched := false
	for _, nic := range interfaces {
		if nic.Flags&net.FlagUp == 0 {
			continue
		}
		if !c.Interfaces.Match(nic.Name, 0) {
			passedOver = append(passedOver, nic.Name)
			continue
		}
		matched = true
		addrs, err := c.addrsOn(nic)
		if err != nil {
			return nil, err
		}
		if nic.Flags&net.FlagRunning != 0 {
			running = append(running, addrs...)
		} else {
			idle = append(idle, addrs...)
		}
	}
	if !matched && c.Interfaces.Set() {
		return nil, fmt.Errorf("NCCL_SOCKET_IFNAME=%q matches none of the interfaces that are up: %s",
			c.Interfaces, printable(strings.Join(passedOver, ", ")))
	}
	return append(running, idle...), nil
}

func (c *Config) addrsOn(nic net.Interface) (found [][]byte, _ error) {
	addrs, err := nic.Addrs()
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", nic.Name, err)
	}
	for _, a := range addrs {
		prefix, _ := netip.ParsePrefix(a.String())
		ip := prefix.Addr()
		// An IPv6 link-local address needs a zone, which means nothing on another host.
		usable := ip.IsGlobalUnicast() || ip.Is4() && ip.IsLinkLocalUnicast()
		if usable && c.Sockets.Family.Has(ip) {
			found = append(found, ip.AsSlice())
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
