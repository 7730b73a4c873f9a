package control

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/goccl/goccl/internal/control/pb"
)

// A ticket gives the owner of a rank's process the job's secret and the way to
// the rank. It is a memfd, which the kernel opens through /proc only for those who
// may read the process's environment. It can be read while the process is frozen,
// and does not outlive it.
const (
	ticketName = "goccl-ticket"
	maxTicket  = 1 << 20
)

// keepTicket holds a ticket until the plane closes.
func (p *Plane) keepTicket(name string) {
	ticket := &pb.Ticket{
		Secret: p.cfg.Secret, Rendezvous: p.cfg.Address, Size: int64(p.cfg.Size),
		Places: []*pb.Place{{Rank: int64(p.cfg.Rank), Name: name}},
	}
	joining := p.postTicket(ticket)
	defer joining.Close()
	select {
	case <-p.introduced:
	case <-p.alive.Done():
		return
	}
	ticket.Places[0] = p.placeOf(p.cfg.Rank)
	for step := 1; step < p.cfg.Size; step *= 2 {
		ticket.Places = append(ticket.Places, p.placeOf(p.after(step)))
	}
	defer p.postTicket(ticket).Close()
	_ = joining.Close()
	if addresses := ticket.Places[0].GetAddresses(); len(addresses) > 0 {
		p.cfg.Log.Info("goccl status can reach this rank", "address", addresses[0])
	}
	<-p.alive.Done()
}

// postTicket returns nil if it fails: a job can do without a ticket.
func (p *Plane) postTicket(ticket *pb.Ticket) *os.File {
	file, err := writeTicket(ticket)
	if err != nil {
		p.cfg.Log.Info("goccl status will not find this rank without the secret", "why", err)
	}
	return file
}

func writeTicket(ticket *pb.Ticket) (*os.File, error) {
	data, err := proto.Marshal(ticket)
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate(ticketName, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	file := os.NewFile(uintptr(fd), ticketName)
	if err = file.Chmod(0o400); err == nil {
		_, err = file.Write(data)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Tickets returns those of a process's ranks. Each has at least one place.
func Tickets(pid int) ([]*pb.Ticket, error) {
	dir := fmt.Sprintf("/proc/%d/fd", pid)
	entries, err := os.ReadDir(dir)
	var tickets []*pb.Ticket
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if target, _ := os.Readlink(path); target != "/memfd:"+ticketName+" (deleted)" {
			continue
		}
		if ticket := readTicket(path); ticket != nil {
			tickets = append(tickets, ticket)
		}
	}
	return tickets, err
}

// readTicket returns nil if the descriptor has been closed or reused meanwhile.
func readTicket(path string) *pb.Ticket {
	// O_PATH opens nothing, so a pipe that has taken the number loses no byte.
	handle, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(handle)
	path = fmt.Sprint("/proc/self/fd/", handle)
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxTicket))
	ticket := new(pb.Ticket)
	if err != nil || proto.Unmarshal(data, ticket) != nil || len(ticket.GetSecret()) == 0 || len(ticket.GetPlaces()) == 0 {
		return nil
	}
	for _, place := range ticket.GetPlaces() {
		if !inJob(place.GetRank(), ticket.GetSize()) {
			return nil
		}
	}
	return ticket
}

func inJob(rank, size int64) bool { return 0 <= rank && rank < size && size <= MaxSize }
