package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/topo"
)

// A way is a transport that could carry some traffic: how it would, or why it cannot.
type way struct {
	kind        config.Transports
	how, cannot string
}

// use picks the first way that works, as a pair of ranks does.
func (e *exam) use(traffic string, ways ...way) Use {
	var reasons []string
	for _, w := range ways {
		if ban := e.config.WhyNot(w.kind); ban != "" {
			w.cannot = "it is ruled out by " + ban
		}
		if w.cannot == "" {
			return Use{traffic, w.kind.String(), strings.Join(append([]string{w.how}, reasons...), "; ")}
		}
		reasons = append(reasons, fmt.Sprintf("not %v, since %s", w.kind, w.cannot))
	}
	return Use{traffic, "none", strings.Join(reasons, "; ")}
}

func (e *exam) listUses() {
	rdma := way{kind: config.IB, how: "RDMA over " + some(namesOf(e.ports, rdmaPort.String))}
	if len(e.ports) == 0 {
		rdma.cannot = e.noRDMA
	}
	sockets := way{kind: config.TCP, how: "sockets over the first of these that connects: " + some(e.sockets)}
	if len(e.sockets) == 1 {
		sockets.how = "sockets over " + e.sockets[0]
	} else if len(e.sockets) == 0 {
		// Even RDMA links are set up over sockets.
		sockets.cannot = "no interface has an address for other hosts"
	}
	local := []way{{kind: config.SHM, how: "shared host memory"}, rdma, {kind: config.TCP, how: "sockets over loopback"}}
	rdma.cannot = cmp.Or(rdma.cannot, sockets.cannot)
	r := e.report
	r.Uses = []Use{
		e.use("within a process", append([]way{{kind: config.P2P, how: "ranks use each other's buffers directly"}}, local...)...),
		e.use("between processes", local...),
		e.use("between hosts", rdma, sockets),
	}
	if r.Uses[1].Transport == "none" {
		e.check("settings").say(Fault, "no transport can connect two processes: "+r.Uses[1].Why, "Unset the settings named.")
	} else if r.Uses[2].Transport == "none" && sockets.cannot == "" {
		e.check("settings").say(Warning, "no transport can connect two hosts: "+r.Uses[2].Why, "Unset the settings named, unless jobs stay on this host.")
	}
	if e.gpus != nil {
		e.listGPUPairs(local)
		e.listGPUNICs(r.Uses[2].Transport == "ib")
	}
}

func (e *exam) listGPUPairs(fallbacks []way) {
	var uses []Use
	pairs := map[Use][]string{}
	for a := range e.gpus.GPUs {
		for b := a + 1; b < len(e.gpus.GPUs); b++ {
			u := e.use("between GPUs", append([]way{e.p2pWay(a, b)}, fallbacks...)...)
			if pairs[u] == nil {
				uses = append(uses, u)
			}
			pairs[u] = append(pairs[u], fmt.Sprint(a, "-", b))
		}
	}
	for _, u := range uses {
		if len(uses) > 1 {
			u.Why = some(pairs[u]) + ": " + u.Why
		}
		e.report.Uses = append(e.report.Uses, u)
	}
}

func (e *exam) p2pWay(a, b int) way {
	w := way{kind: config.P2P, how: "kernels use each other's memory"}
	path, known := e.gpuPath(a, b)
	if known && path.Type == topo.NVL {
		w.how += " over NVLink"
	} else if known {
		w.how += fmt.Sprintf(" over PCIe (%v)", path.Type)
	}
	switch err := cmp.Or(e.gpus.Outcomes[a][b], e.gpus.Outcomes[b][a]); {
	case errors.Is(err, ErrNoPeerAccess):
		w.cannot = err.Error()
	case known && !path.Direct:
		w.cannot = fmt.Sprintf("their path, %v, is beyond NCCL_P2P_LEVEL or its default", path.Type)
	case err != nil:
		w.cannot = "it fails its test"
	}
	return w
}

func (e *exam) listGPUNICs(rdma bool) {
	for ordinal, seen := range e.gpus.GPUs {
		g := e.machine.GPUByBusID(seen.BusID)
		if g == nil || !rdma {
			continue
		}
		nics := e.machine.NearestNICs(g)
		if len(nics) == 0 || !nics[0].RDMA {
			continue
		}
		why := fmt.Sprintf("nearest is %s (%v), ", some(namesOf(nics, (*topo.NIC).String)), e.machine.NICPath(g, nics[0]).Type)
		switch {
		case slices.ContainsFunc(nics, func(nic *topo.NIC) bool { return !e.machine.NICPath(g, nic).Direct }):
			why += "staged in host memory, since that is beyond NCCL_NET_GDR_LEVEL or its default"
		case e.direct == "":
			why += "staged in host memory, since GPUDirect RDMA is missing"
		default:
			why += "with GPUDirect RDMA"
		}
		e.report.Uses = append(e.report.Uses, Use{fmt.Sprintf("GPU %d to hosts", ordinal), "ib", why})
	}
}
