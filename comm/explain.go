package comm

import (
	"cmp"
	"context"
	"slices"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
)

// Route says how a call runs.
type Route struct {
	// Algorithm is the plan's name, such as "TwoShot" or "Ring".
	Algorithm string
	// Transports are those of this rank's links so far: "p2p", "shm", "ib" or "tcp".
	Transports []string
}

// Explain says how a call would run. It involves no other rank. For device
// memory, the communicator must have made a device call.
func (c *Comm) Explain(call Call) (Route, error) {
	if err := c.acquire(context.Background()); err != nil {
		return Route{}, err
	}
	defer c.release()
	var sig signature
	if err := c.vet(&call, &sig); err != nil {
		return Route{}, err
	}
	var chooser *planner.Planner
	var links []engine.Traffic
	switch {
	case !sig.Device:
		chooser, links = c.host.planner(), c.host.engine.Traffic()
	case c.gpu.planner != nil:
		chooser = c.gpu.planner
		if device := c.gpu.engine.Load(); device != nil {
			links = device.Links()
		}
	default:
		return Route{}, refuse("the ranks' GPUs are unknown until the first device call")
	}
	route := Route{Algorithm: "Send"}
	if sig.Kind != kindSend && sig.Kind != kindAllToAllV {
		choice, _ := choose(chooser, &sig, call.counts, new([]int))
		route.Algorithm = choice.Option.Name
	}
	slices.SortFunc(links, func(a, b engine.Traffic) int { return cmp.Compare(a.Transport, b.Transport) })
	for _, link := range links {
		route.Transports = append(route.Transports, link.Transport.String())
	}
	route.Transports = slices.Compact(route.Transports)
	return route, nil
}
