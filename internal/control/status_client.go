package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
)

// Why a rank gave no status. Any other error means that it could not be reached.
var (
	// ErrSilent says that the rank's kernel took the call, and its process did not answer.
	ErrSilent = errors.New("it does not answer")
	// ErrVacant says that nothing listens where the rank did.
	ErrVacant = errors.New("nothing listens there")
)

// Inspector asks a job's ranks for their status, from outside the job. It calls
// each directly, so it depends on no other. It is safe for concurrent use.
type Inspector struct {
	dialer   dialer
	patience time.Duration
}

// NewInspector gives each rank that long to answer.
func NewInspector(secret []byte, patience time.Duration) (*Inspector, error) {
	k, err := keys.Derive(secret)
	return &Inspector{dialer{keys: k, silence: 2 * patience}, patience}, err
}

// Nearby lists the job's ranks in this network namespace, without their numbers.
func (in *Inspector) Nearby() ([]*pb.Place, error) {
	table, err := os.ReadFile("/proc/net/unix")
	prefix := namePrefix(in.dialer.keys)
	var names []string
	for line := range strings.Lines(string(table)) {
		if _, rest, found := strings.Cut(line, " "+socketName(prefix)); found {
			names = append(names, prefix+strings.TrimSpace(rest))
		}
	}
	slices.Sort(names)
	var places []*pb.Place
	for _, name := range slices.Compact(names) {
		places = append(places, &pb.Place{Rank: -1, Name: name})
	}
	return places, err
}

// Ask returns a reply whose numbers are those of a job.
func (in *Inspector) Ask(ctx context.Context, place *pb.Place, q *pb.StatusQuery) (*pb.StatusReply, error) {
	ctx, cancel := context.WithTimeout(ctx, in.patience)
	defer cancel()
	var endpoints []endpoint
	if place.GetName() != "" {
		endpoints = append(endpoints, endpoint{"unix", socketName(place.GetName())})
	}
	for _, address := range place.GetAddresses() {
		endpoints = append(endpoints, endpoint{"tcp", address})
	}
	c, err := in.dialer.dialAny(ctx, endpoints, cmp.Or(place.GetName(), statusName))
	if c == nil {
		return nil, whyUnanswered(err)
	}
	defer c.close()
	reply, err := pb.NewStatusClient(c).Describe(ctx, q)
	if err != nil {
		if deadline, _ := ctx.Deadline(); !time.Now().Before(deadline) {
			return nil, ErrSilent
		}
		return nil, err
	}
	outside := func(rank int64) bool { return !inJob(rank, reply.GetSize()) }
	misplaced := func(p *pb.Place) bool { return outside(p.GetRank()) }
	if outside(reply.GetRank()) || slices.ContainsFunc(reply.GetLeft(), outside) || slices.ContainsFunc(reply.GetPlaces(), misplaced) {
		return nil, errors.New("its answer is malformed")
	}
	return reply, nil
}

// whyUnanswered goes by the rank's best address: the others, such as docker0's,
// may lead anywhere.
func whyUnanswered(err error) error {
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return fmt.Errorf("it has no address: %w", ErrVacant)
	}
	for _, err = range joined.Unwrap() {
		op, _ := errors.AsType[*net.OpError](err)
		dialling := op != nil && op.Op == "dial"
		if !dialling && errors.Is(err, context.DeadlineExceeded) {
			return ErrSilent
		}
		if !dialling || op.Net != "unix" {
			break
		}
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		return ErrVacant
	}
	return err
}
