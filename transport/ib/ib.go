// Package ib links two ranks through InfiniBand or RoCE.
//
// A link is a channel: numbered notes, each of which may announce a payload that
// an RDMA write has put into the peer's inbox. The channel runs on rails, which are
// pairs of ports with proven queue pairs between them. A socket stands by. Over it
// the ends agree on rails, at first and after a failure, and it carries the notes
// itself when no rail is left. docs/rdma.md has the details.
package ib

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/transport"
)

// Transport implements transport.Transport for one rank.
type Transport struct {
	config *config.Config
	log    *slog.Logger
	inventory
	// host and gpu are the ports as seen from each kind of memory.
	host, gpu offer
	direct    gpuDirect
	warned    sync.Map // by text
}

// New finds the ports that the settings allow, and opens none. Until the rank is
// placed, it prefers the first.
func New(cfg *config.Config, log *slog.Logger) *Transport {
	t := &Transport{config: cfg, log: log}
	if cfg.Transports.Has(config.IB) {
		t.inventory = takeInventory(sysfsDevices, cfg.HCAs)
	}
	t.host = t.prefer(nil)
	t.gpu = t.host
	return t
}

// Kind implements transport.Transport.
func (*Transport) Kind() config.Transports { return config.IB }

// PlaceHost gives host links the rank's share of the ports nearest its NUMA node,
// which is -1 if it has none. The rank has one of a host's seats. It must precede Host.
func (t *Transport) PlaceHost(m *topo.Machine, node, seat, seats int) {
	if len(t.ports) == 0 {
		return
	}
	var best []*topo.NIC
	for _, n := range m.NUMANodes {
		if node < 0 || n.Number == node {
			for _, nic := range m.BestNICs(n.Node) {
				if !slices.Contains(best, nic) {
					best = append(best, nic)
				}
			}
		}
	}
	t.host = t.prefer(topo.Share(best, seat, seats))
}

// prefer returns all ports, with the nearest first.
func (t *Transport) prefer(nearest []*topo.NIC) offer {
	var near, far []port
	for _, p := range t.ports {
		if slices.ContainsFunc(nearest, p.is) {
			near = append(near, p)
		} else {
			far = append(far, p)
		}
	}
	return offer{Ports: append(near, far...), Near: max(1, len(near)), TCP: t.config.Transports.Has(config.TCP), Strict: t.config.Strict}
}

// LinkBytes returns how much memory the links of all ranks in this process may take
// in all. It is 0 if there will be no RDMA links.
func (t *Transport) LinkBytes() int64 {
	if len(t.ports) == 0 || lockLimit() < leastLockLimit {
		return 0
	}
	// Each NIC pins the memory anew.
	return (lockLimit() - regionShare()) / int64(min(len(t.ports), maxRails))
}

// checkLimit refuses a limit that leaves no useful buffers, and warns of a low one.
func (t *Transport) checkLimit() error {
	if lockLimit() < leastLockLimit {
		return fmt.Errorf("%s, and RDMA needs at least %d KiB", describeLimit(), leastLockLimit>>10)
	}
	if lockLimit() < ampleLockLimit {
		if t.config.Strict {
			return fmt.Errorf("%s, and %w to smaller buffers", describeLimit(), transport.ErrStrict)
		}
		t.warn(describeLimit() + ", so RDMA may use smaller buffers and copy more; set it to unlimited")
	}
	return nil
}

// warn says each thing once, though a pair may have several links.
func (t *Transport) warn(text string, attrs ...slog.Attr) {
	if _, again := t.warned.LoadOrStore(text, true); !again {
		t.log.LogAttrs(context.Background(), slog.LevelWarn, text, attrs...)
	}
}
