package engine

import (
	"context"
	"errors"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/transport"
)

// Fallback keeps the device links that end up in host memory within the host's scratch.
type Fallback struct {
	// Size is planner.Planner.Fallback.
	Size func(g gpu.Geometry, copies int) (lanes, extraBytes int)
	// Take reports whether the host has so many bytes left. GiveBack returns them.
	Take     func(bytes int) bool
	GiveBack func(bytes int)
}

const mostCopies = 2

// hostCopies returns how many inboxes in host memory one end of a link has.
func hostCopies(over config.Transports) int {
	switch over {
	case config.P2P:
		return 0
	case config.SHM:
		return 1
	}
	return mostCopies
}

func (f *Fallback) lanes(g gpu.Geometry, copies int) int {
	lanes, _ := f.Size(g, copies)
	return lanes
}

// dial serves as transport.DeviceSpec.Dial.
func (f *Fallback) dial(ctx context.Context, t transport.Transport, p *transport.Pair, spec transport.DeviceSpec) (*transport.DeviceLink, error) {
	var extra int
	if spec.Geometry.Lanes, extra = f.Size(spec.Geometry, hostCopies(t.Kind())); extra > 0 && !f.Take(extra) {
		return nil, errors.New("the host's 64 MiB of scratch have no room for one more link that was planned in faster memory: " +
			"set GOCCL_TRANSPORT to those that work")
	}
	link, err := t.Device(ctx, p, &spec)
	if err != nil {
		f.GiveBack(extra)
		return nil, err
	}
	link.OnClose(func() error {
		f.GiveBack(extra)
		return nil
	})
	return link, nil
}

// agreeOnWidth gives a route no more lanes than the narrowest link has that any rank uses for it.
func (d *Device) agreeOnWidth(ctx context.Context, r *DeviceRoute, barrier Barrier) error {
	g, ours := r.set.spec.Geometry, 0
	for _, peer := range r.plan.Peers() {
		ours = max(ours, hostCopies(r.links[peer].Transport))
	}
	r.width = g.Lanes
	for copies := 1; copies <= mostCopies && d.Fallback.lanes(g, mostCopies) < r.width; copies++ {
		if found, err := barrier(ctx, ours >= copies); err != nil || !found {
			return err
		}
		r.width = d.Fallback.lanes(g, copies)
	}
	return nil
}

// fit returns how many of the lanes that each channel wants the route has.
func (d *Device) fit(r *DeviceRoute, lanes int) int {
	switch {
	case r.width == r.set.spec.Geometry.Lanes:
		return lanes
	case d.Gated: // the channels take turns
		return min(lanes, r.width)
	}
	return min(lanes, r.width/len(r.plan.Channels))
}
