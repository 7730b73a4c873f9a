package control

import (
	"context"
	"crypto/rand"
	"encoding/base32"
	"net/netip"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
)

// statusName is the TLS server name that every rank also answers to, for a
// caller that has only an address.
const statusName = "goccl-status"

// namePrefix starts the names of all ranks with these keys, so that a holder of
// the secret can pick out their sockets without calling any other.
func namePrefix(k *keys.Keys) string {
	const labelChars = 15 // a multiple of 5 needs no padding
	return base32.StdEncoding.EncodeToString([]byte(k.Label[:labelChars]))
}

func newName(k *keys.Keys) string { return namePrefix(k) + rand.Text() }

type statusServer struct {
	pb.UnimplementedStatusServer
	p *Plane
}

// offerStatus must come before the server serves.
func (p *Plane) offerStatus(name string) {
	pb.RegisterStatusServer(p.server.grpc, statusServer{p: p})
	p.workers.Go(func() { p.keepTicket(name) })
}

// Describe works whatever has become of the job, until the plane closes.
func (s statusServer) Describe(_ context.Context, q *pb.StatusQuery) (*pb.StatusReply, error) {
	p := s.p
	reply := &pb.StatusReply{Rank: int64(p.cfg.Rank), Size: int64(p.cfg.Size)}
	if p.cfg.Report != nil {
		reply.Report = p.cfg.Report()
	}
	select {
	case <-p.introduced:
	default:
		return reply, nil
	}
	if !q.GetPlaces() {
		return reply, nil
	}
	for rank := range p.cfg.Size {
		reply.Places = append(reply.Places, p.placeOf(rank))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for rank, standing := range p.standing {
		if standing == left {
			reply.Left = append(reply.Left, int64(rank))
		}
	}
	return reply, nil
}

func (p *Plane) placeOf(rank int) *pb.Place {
	m := p.roster.GetMembers()[rank]
	place := &pb.Place{Rank: int64(rank), Name: m.GetName()}
	if !p.roster.GetOneHost() {
		for _, ip := range p.addrsOf(rank) {
			place.Addresses = append(place.Addresses, netip.AddrPortFrom(ip, uint16(m.GetPort())).String())
		}
	}
	return place
}
