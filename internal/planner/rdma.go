package planner

import (
	"cmp"
	"math"
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/plan"
)

// rdmaMessage is what posting a write and reading its completion takes of a core.
const rdmaMessage = 0.3 * us

// shareRDMA divides each process's limit on locked memory among its ranks.
func (j *Job) shareRDMA(ranksByProcess map[uint64]int) {
	j.allRDMA = !slices.ContainsFunc(j.Members, func(m Member) bool { return m.RDMABytes == 0 })
	j.rdmaBytes = math.MaxInt64
	if len(j.Hosts) == 1 && j.Transports.Has(config.SHM) {
		return // nothing is registered
	}
	for _, m := range j.Members {
		if m.RDMABytes > 0 {
			j.rdmaBytes = min(j.rdmaBytes, m.RDMABytes/int64(ranksByProcess[m.Process]))
		}
	}
}

// registrable shrinks the links' scratch to one of that many parts of what a rank may register.
func (j *Job) registrable(s scratch, parts int64) scratch {
	if room, links := j.rdmaBytes/parts, int64(s.budget+s.transferBudget); room < links {
		s.budget, s.transferBudget = int(int64(s.budget)*room/links), int(int64(s.transferBudget)*room/links)
	}
	return s
}

// deviceCopies is how often a link may lie in device memory: with GPUDirect RDMA its outbox does too.
func (m *model) deviceCopies() int {
	if m.hostCopies == 2 && slices.ContainsFunc(m.Members, func(member Member) bool { return member.RDMABytes > 0 }) {
		return 2
	}
	return 1
}

// rdmaRates returns the rate of the host's fastest RDMA port, and that of all together.
func (l *Layout) rdmaRates() (fastest, total float64) {
	if l.machine != nil {
		for _, nic := range l.machine.NICs {
			if nic.RDMA {
				fastest, total = max(fastest, nic.GBps*gb), total+float64(nic.GBps*gb)
			}
		}
	}
	return cmp.Or(fastest, unknownLineRate), cmp.Or(total, unknownLineRate)
}

// networked reports whether two ranks talk through a NIC or a socket.
func (f *fabric) networked(a, b int) bool {
	return f.Expected(a, b, f.device)&(config.IB|config.TCP) != 0
}

// network prices such a link where the topology does not say which ports it takes.
func (f *fabric) network(a, b int) plan.LinkRate {
	if f.Expected(a, b, f.device) != config.IB {
		return f.socket(a, b)
	}
	from, _ := f.layout(a).rdmaRates()
	to, _ := f.layout(b).rdmaRates()
	return plan.LinkRate{Latency: rdmaLatency, Message: rdmaMessage, Bandwidth: min(from, to), Port: networkPort}
}
