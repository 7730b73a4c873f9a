// Package launch finds this process's place in a job from what its launcher
// left in the environment, and starts the ranks of a local job.
package launch

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/ports"
)

// Job is one process's place in a job.
type Job struct {
	Rank, Size int
	// LocalRank counts the ranks of this host. It is 0 if the launcher does
	// not say and the job may span hosts.
	LocalRank int
	// Address is the host:port of rank 0, or "" for a one-host job that meets
	// on a Unix socket derived from Secret.
	Address  string
	Secret   []byte // 32 bytes, with the launcher's job id mixed in
	Launcher string // for messages
}

// String describes the job without its secret.
func (j Job) String() string {
	return fmt.Sprintf("rank %d of %d (launcher: %s)", j.Rank, j.Size, j.Launcher)
}

// A placement is what a launcher says about this process.
type placement struct {
	launcher   string
	rank, size int
	localRank  int    // -1 if unknown
	oneHost    bool   // all ranks are on this host, and id tells the job from others here
	id         string // the same on every rank
	host       string // of rank 0, if the launcher says
	port       int    // to use if MASTER_PORT is unset; 0 if there is no safe choice
	portTaken  bool   // the launcher itself listens on MASTER_PORT
}

// Detect reads the launcher's variables. A process that no launcher started is
// a job of one, and touches no file.
func Detect(cfg *config.Config) (Job, error) {
	return detect(cfg, os.Getenv)
}

func detect(cfg *config.Config, getenv func(string) string) (Job, error) {
	e := &environ{getenv: getenv}
	p := innermost(e)
	if e.err != nil {
		return Job{}, e.err
	}
	job := Job{Rank: p.rank, Size: p.size, Launcher: p.launcher}
	if p.size == 1 {
		job.Secret = randomSecret()
		return job, nil
	}
	if job.Address = p.address(cfg, e); e.err != nil {
		return Job{}, e.err
	}
	switch {
	case p.localRank >= 0:
		job.LocalRank = p.localRank
	case p.oneHost || isLoopback(job.Address):
		job.LocalRank = p.rank
	}
	var err error
	if job.Secret, err = jobSecret(cfg.Token, getenv("HOME"), p.id); err != nil {
		return Job{}, err
	}
	return job, nil
}

func (p placement) address(cfg *config.Config, e *environ) string {
	if cfg.CommID != "" && p.launcher != gocclRun {
		return cfg.CommID
	}
	if p.oneHost {
		return ""
	}
	host := cmp.Or(e.host("MASTER_ADDR"), p.host)
	if host == "" {
		e.failf("%s gives no address for rank 0 of these %d ranks: set MASTER_ADDR and MASTER_PORT, or NCCL_COMM_ID=host:port", p.launcher, p.size)
	}
	port := e.optional("MASTER_PORT", 1, maxPort, p.port)
	switch open := cfg.Sockets.Ports; {
	case open != ports.Range{} && (p.portTaken || !e.has("MASTER_PORT")):
		// Listeners fill the range from below.
		port = open.High - portFor(p.id)%((open.High-open.Low+1)/2)
	case port == 0:
		e.failf("MASTER_ADDR is set but MASTER_PORT is not")
	case p.portTaken && port == maxPort:
		port--
	case p.portTaken:
		port++
	}
	return net.JoinHostPort(host, strconv.Itoa(port))
}

const (
	maxPort     = 65535
	defaultPort = 29500 // PyTorch's
)

// portFor spreads jobs over ports below the ephemeral range, so that two whose
// rank 0 share a host rarely collide. If they do, the second fails to listen.
func portFor(id string) int {
	return 20000 + int(crc32.ChecksumIEEE([]byte(id))%9000)
}

func isLoopback(address string) bool {
	ap, err := netip.ParseAddrPort(address)
	return err == nil && ap.Addr().IsLoopback() || strings.HasPrefix(address, "localhost:")
}
