package comm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/launch"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/scope"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/ib"
	"github.com/goccl/goccl/transport/p2p"
	"github.com/goccl/goccl/transport/shm"
	"github.com/goccl/goccl/transport/tcp"
)

// Init joins the job that a launcher has described in the environment: goccl
// run, torchrun, srun, mpirun, or RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
// With no launcher the job has one rank. Like all the ways to join, it waits
// for the other ranks as long as ctx allows, and ctx plays no part afterwards.
func Init(ctx context.Context, opts ...Option) (*Comm, error) {
	comms, err := InitLocal(ctx, 1, opts...)
	if err != nil {
		return nil, err
	}
	return comms[0], nil
}

// InitLocal is Init with n ranks in each of the launcher's processes. Process p
// gets the ranks from p*n.
func InitLocal(ctx context.Context, n int, opts ...Option) ([]*Comm, error) {
	o, err := resolve(opts)
	if err != nil {
		return nil, err
	}
	job, err := launch.Detect(o.config)
	if err != nil {
		return nil, fmt.Errorf("goccl: %w", err)
	}
	if job.Size == 1 {
		return joinAll(ctx, newID(""), 0, n, n, o)
	}
	return joinAll(ctx, ID{secret: [32]byte(job.Secret), address: job.Address}, job.Rank*n, n, job.Size*n, o)
}

// InitAll makes a job of n ranks in this process. Each needs a goroutine of its own.
func InitAll(ctx context.Context, n int, opts ...Option) ([]*Comm, error) {
	o, err := resolve(opts)
	if err != nil {
		return nil, err
	}
	return joinAll(ctx, newID(""), 0, n, n, o)
}

// InitRank joins the job of id as the given rank of size.
func InitRank(ctx context.Context, id ID, rank, size int, opts ...Option) (*Comm, error) {
	o, err := resolve(opts)
	switch {
	case err != nil:
		return nil, err
	case id == ID{}:
		return nil, refuse("the ID is zero; make one with NewID")
	case id.address == "" && id.host != localHost():
		return nil, refuse("the ID is for a job on another host; to span hosts, give NewID rank 0's address with WithAddress or NCCL_COMM_ID")
	}
	comms, err := joinAll(ctx, id, rank, 1, size, o)
	if err != nil {
		return nil, err
	}
	return comms[0], nil
}

// joinAll joins n ranks, from first.
func joinAll(ctx context.Context, id ID, first, n, size int, o *options) ([]*Comm, error) {
	switch {
	case ctx == nil:
		return nil, errNilContext
	case n < 1 || n > control.MaxSize:
		return nil, refuse(fmt.Sprintf("a job cannot have %d ranks; the size must be from 1 to %d", n, control.MaxSize))
	case size < 1 || size > control.MaxSize:
		return nil, refuse(fmt.Sprintf("a job cannot have %d ranks; the size must be from 1 to %d", size, control.MaxSize))
	case first < 0 || first >= size:
		return nil, refuse(fmt.Sprintf("rank %d is not in a job of size %d", first, size))
	}
	for _, note := range o.config.Notes {
		o.log.Info(note)
	}
	found, err := survey(o.config)
	if err != nil {
		return nil, fmt.Errorf("goccl: %w", err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	comms := make([]*Comm, n)
	var group sync.WaitGroup
	var once sync.Once
	var failure error
	for i := range comms {
		group.Go(func() {
			var err error
			if comms[i], err = join(ctx, id, first+i, size, o.devices[i%len(o.devices)], o, found); err != nil {
				once.Do(func() { failure = err })
				cancel(err)
			}
		})
	}
	if group.Wait(); failure == nil {
		return comms, nil
	}
	for _, c := range comms {
		group.Go(func() { c.Close() })
	}
	group.Wait()
	return nil, failure
}

func newComm(f *family, rank, size int, cfg *config.Config, log *slog.Logger, t topology) *Comm {
	c := &Comm{family: f, rank: rank, size: size, config: cfg, topology: t, log: log, closeDone: make(chan struct{})}
	c.gpu.ordinal = &f.ordinal
	c.gpu.comm, c.gpu.ready, c.host.ready, c.departed.all = c, make(chan struct{}), make(chan struct{}), map[int]time.Time{}
	c.lastCall.Store(math.MaxUint64)
	c.engines.Life, c.endLife = context.WithCancel(context.Background())
	return c
}

func (c *Comm) events() scope.Events {
	return scope.Events{Answer: c.answer, Failed: c.heardFailure, Left: c.heardDeparture}
}

func join(ctx context.Context, id ID, rank, size, device int, o *options, found topology) (*Comm, error) {
	f := newFamily(rank, device)
	c := newComm(f, rank, size, o.config, o.log.With("rank", rank), found)
	c.rdma = ib.New(o.config, c.log)
	self := describeSelf(o.config, device)
	self.RDMABytes = c.rdma.LinkBytes()
	plane, err := scope.Join(ctx, control.Config{
		Rank: rank, Size: size, Secret: id.secret[:], Address: id.address, Silence: o.config.Silence, Log: c.log,
		Interfaces: o.config.Interfaces, Sockets: o.config.Sockets, Card: hostmem.AsBytes([]planner.Member{self}),
		Waiting: f.board.waiting, Report: f.report,
	}, c.events())
	if err != nil {
		c.endLife()
		if cause := (control.Cause{}); errors.As(err, &cause) && ctx.Err() == nil {
			return nil, errorOf(cause)
		}
		return nil, fmt.Errorf("goccl: joining as rank %d of %d: %w", rank, size, err)
	}
	c.plane = plane
	cards := plane.Plane().Cards() // each has a nonce
	c.job, err = planner.SharedJob(string(cards[0]), func() ([]planner.Member, error) { return unpack[planner.Member](cards) })
	if err != nil {
		c.endLife()
		return nil, errors.Join(fmt.Errorf("goccl: %w", err), plane.Close(0))
	}
	f.job = c.job
	c.start(c.job)
	c.log.Info(fmt.Sprintf("joined as rank %d of %d", c.rank, c.size), "hosts", len(c.job.Hosts))
	if err := c.finishJoining(ctx); err != nil {
		err = c.fail(ctx, err) // the other ranks may be waiting for us
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Comm) finishJoining(ctx context.Context) error {
	if err := c.agreeOnHosts(ctx); err != nil {
		return err
	}
	close(c.host.ready)
	// Any two ranks can then make a transfer, without the rest.
	if slices.ContainsFunc(c.job.Members, func(m planner.Member) bool { return !m.NamesDevice }) {
		return nil
	}
	return c.startDevice(ctx)
}

// unpack reads one fixed-size record from each rank.
func unpack[T planner.Member | gpuCard | splitCard](cards [][]byte) ([]T, error) {
	records := make([]T, len(cards))
	for rank, card := range cards {
		record := hostmem.AsBytes(records[rank : rank+1])
		if len(card) != len(record) {
			return nil, fmt.Errorf("rank %d runs another version of goccl", rank)
		}
		copy(record, card)
	}
	return records, nil
}

// More links than this under way at once would only queue for the cores, until their set-up timed out.
const mostDials, dialsPerCore = 64, 128

// start takes the job that plans for host memory.
func (c *Comm) start(forHost *planner.Job) {
	self, neighbours := &c.job.Members[c.rank], 0
	for _, m := range c.family.job.Members {
		if m.Process == self.Process {
			neighbours++
		}
	}
	c.engines.Self, c.engines.Size, c.engines.Summon, c.engines.Gone = c.rank, c.size, c.summon, c.gone
	c.engines.Awaited.Store(int64(c.rank)) // or every rank that is still connecting would ask rank 0
	c.engines.Name, c.engines.JobRank, c.engines.Spares = c.plane.Name(), c.plane.JobRank, &c.family.spares
	c.engines.Crowd = spin.Crowd{Threads: c.job.Crowding(c.rank) > 1, Goroutines: neighbours > runtime.GOMAXPROCS(0)}
	c.engines.Dials = min(mostDials, int(dialsPerCore/max(1, c.job.Crowding(c.rank))))
	if neighbours >= runtime.GOMAXPROCS(0) {
		c.engines.Background.Enable()
	}
	c.engines.Chooser = &transport.Chooser{
		Transports: []transport.Transport{p2p.New(c.config, c.log), shm.Transport{}, c.rdma, tcp.Transport{}}, Config: c.config, Log: c.log,
	}
	c.engines.Pair = func(peer int, topic string) *transport.Pair {
		other := &c.job.Members[peer]
		return &transport.Pair{
			Rank: c.rank, Peer: peer, SameHost: other.Host == self.Host, SameProcess: other.Process == self.Process,
			Addrs: c.plane.Addrs(), Sockets: c.config.Sockets, Post: c.plane, Topic: topic, Forsaken: c.forsaken.Load,
			Owner: c.plane.JobRank(c.rank), Cores: int(math.Round(1 / c.job.Crowding(c.rank))), Threads: runtime.GOMAXPROCS(0) / neighbours,
		}
	}
	c.host.start(c, forHost)
	c.family.board.add(c)
	c.watch()
}
