package control

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goccl/goccl/internal/control/pb"
)

// The rendezvous refuses a second claim to a rank, but closes once the job has begun. So a
// process also holds its rank as a socket's name, against others on its host, and one that
// waits to join asks a rank 0 on another host whether its rank is there already.

// claimsName is the TLS server name under which rank 0 answers that.
const claimsName = "goccl-claims"

func claimedText(rank int64, by string) string {
	return fmt.Sprintf("rank %d is already claimed by %s: start each rank once, "+
		"and give each job its own address or GOCCL_TOKEN", rank, by)
}

// claim is a rank that this process holds. It may join again while it does.
type claim struct {
	listener net.Listener // accepts nobody
	planes   int
}

var claims = struct {
	sync.Mutex
	held map[string]*claim
}{held: map[string]*claim{}}

// jobDigest tells jobs apart that differ in secret or port. Ranks may spell the host differently.
func (p *Plane) jobDigest() [sha256.Size]byte {
	return sha256.Sum256(fmt.Append(nil, p.dialer.keys.Label, p.cfg.meetingPort()))
}

// stake claims the rank until the plane closes, and reports whether this process had it already.
func (p *Plane) stake(ctx context.Context) (again bool, _ error) {
	digest := p.jobDigest()
	at := endpoint{"unix", socketName(fmt.Sprintf("claim-%x-%d", digest[:16], p.cfg.Rank))}
	claims.Lock()
	defer claims.Unlock()
	c, again := claims.held[at.address]
	if !again {
		listener, err := listenPatiently(ctx, at)
		if errors.Is(err, syscall.EADDRINUSE) {
			return false, p.rivalAt(ctx, at)
		} else if err != nil {
			return false, err
		}
		c = &claim{listener: listener}
		claims.held[at.address] = c
	}
	c.planes++
	p.unstake = func() {
		claims.Lock()
		defer claims.Unlock()
		if c.planes--; c.planes == 0 {
			delete(claims.held, at.address)
			_ = c.listener.Close()
		}
	}
	return again, nil
}

// rivalAt names the holder of a claim. Anyone can take a name, so another user's counts for nothing.
func (p *Plane) rivalAt(ctx context.Context, at endpoint) error {
	conn, err := new(net.Dialer).DialContext(ctx, at.network, at.address)
	if err != nil {
		return nil // it has gone since
	}
	defer conn.Close()
	var holder *unix.Ucred
	if raw, err := conn.(*net.UnixConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { holder, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	if holder == nil || int(holder.Uid) != os.Geteuid() {
		return nil
	}
	by := "another process on this host"
	if holder.Pid > 0 { // it is in our PID namespace
		by = fmt.Sprintf("process %d on this host", holder.Pid)
	}
	return Cause{Mismatch, p.cfg.Rank, claimedText(int64(p.cfg.Rank), by)}
}

// claimsPort is where rank 0 listens for the job if it can: at the end of the allowed range,
// or else among the ports that Linux would choose from.
func (p *Plane) claimsPort() int {
	const firstEphemeral, ephemeral = 32768, 28232
	digest := p.jobDigest()
	port := p.cfg.Sockets.Ports.High
	if port == 0 {
		port = firstEphemeral + 1 + int(binary.LittleEndian.Uint32(digest[16:])%(ephemeral-1))
	}
	if port == p.cfg.meetingPort() {
		port--
	}
	return port
}

// listenOutside opens the overlay's listener for other hosts.
func (p *Plane) listenOutside(ctx context.Context) (net.Listener, error) {
	if p.cfg.Rank == 0 {
		if l, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint(":", p.claimsPort())); err == nil {
			return l, nil
		}
	}
	return p.cfg.Sockets.Ports.Listen(ctx, "", p.cfg.meetingPort())
}

// claimsServer is the rendezvous of a job that has begun, and only ever refuses.
type claimsServer struct {
	pb.UnimplementedRendezvousServer
	p *Plane
}

// Introduce refuses the caller if another process answers as its rank. One that has left or
// died makes room for a later job's.
func (s claimsServer) Introduce(stream pb.Rendezvous_IntroduceServer) error {
	a, err := stream.Recv()
	if err != nil {
		return err
	}
	p, vacant := s.p, status.Error(codes.NotFound, "no other process holds the rank")
	select {
	case <-p.introduced:
	default:
		return vacant
	}
	if !p.cfg.isRank(a.GetRank()) || p.roster.GetMembers()[a.GetRank()].GetName() == a.GetMember().GetName() {
		return vacant
	}
	if _, err := p.Ask(stream.Context(), int(a.GetRank()), nil); err != nil {
		return vacant
	}
	text := claimedText(a.GetRank(), "another process, with which the job has begun")
	p.cfg.Log.Warn("refused a rank", "why", text)
	return stream.Send(&pb.Reply{Kind: &pb.Reply_Refusal{Refusal: text}})
}

// unlessClaimed runs meet, but ends it if the rank turns out to be another host's.
func (p *Plane) unlessClaimed(ctx context.Context, name string, meet func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	var refusal string
	var asking sync.WaitGroup
	asking.Go(func() {
		for refusal == "" && sleep(ctx, p.cfg.beat()) {
			refusal = p.askOfClaim(ctx, name)
		}
		cancel()
	})
	err := meet(ctx)
	cancel()
	if asking.Wait(); err != nil && refusal != "" {
		return Cause{Mismatch, p.cfg.Rank, printable(refusal)}
	}
	return err
}

// askOfClaim returns rank 0's refusal, if it gives one.
func (p *Plane) askOfClaim(ctx context.Context, name string) string {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.Silence)
	defer cancel()
	at := p.meetingPoint()
	host, _, _ := net.SplitHostPort(at.address)
	at.address = net.JoinHostPort(host, strconv.Itoa(p.claimsPort()))
	c, err := p.dialer.dial(ctx, at, claimsName)
	if err != nil {
		return ""
	}
	defer c.close()
	stream, err := pb.NewRendezvousClient(c).Introduce(ctx)
	if err != nil || stream.Send(&pb.Arrival{Version: wireVersion, Rank: int64(p.cfg.Rank), Member: &pb.Member{Name: name}}) != nil {
		return ""
	}
	reply, _ := stream.Recv() // no reply is no refusal
	return reply.GetRefusal()
}
