package perf

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/size"
)

// describe finds out, for the header, where the ranks are and what they will run.
func (b *benchmark) describe(ctx context.Context, r *harness.Rank, rep *report) error {
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	mine := device{Rank: r.Rank(), Pid: os.Getpid(), Hostname: host, Ordinal: -1, Name: "host memory"}
	if gpu := r.GPU(); gpu != nil {
		mine.Ordinal, mine.BusID, mine.Name = gpu.Ordinal, gpu.BusID, gpu.Name
	}
	// This comes first: routes on a device are known only after a call on it.
	if rep.Devices, err = r.Share(ctx, mine); err != nil {
		return err
	}
	// Links are made on first use, so each algorithm runs before the transports are asked for.
	warmed := map[string]bool{}
	for _, v := range b.variants {
		stretches, err := b.stretches(r, v)
		if err != nil {
			return err
		}
		rep.addAlgorithms(v.String(), strings.Join(names(stretches, stretch.String), ", "))
		for _, s := range stretches {
			if warmed[s.algorithm] {
				continue
			}
			warmed[s.algorithm] = true
			if _, err := r.Time(ctx, b.newCase(r, v, s.last), harness.Method{Iterations: 1}); err != nil {
				return err
			}
		}
	}
	route, err := r.Route(b.newCase(r, b.variants[0], b.sizes[0]))
	if err != nil {
		return err
	}
	transports, err := r.Share(ctx, route.Transports)
	rep.Transports = slices.Compact(slices.Sorted(slices.Values(slices.Concat(transports...))))
	return err
}

// A stretch is consecutive sizes that use one algorithm.
type stretch struct {
	algorithm   string
	first, last size.Bytes
}

func (s stretch) String() string {
	if s.first == s.last {
		return fmt.Sprintf("%s at %v", s.algorithm, s.first)
	}
	return fmt.Sprintf("%s from %v to %v", s.algorithm, s.first, s.last)
}

func (b *benchmark) stretches(r *harness.Rank, v variant) ([]stretch, error) {
	var all []stretch
	for _, bytes := range b.sizes {
		route, err := r.Route(b.newCase(r, v, bytes))
		if err != nil {
			return nil, err
		}
		if len(all) == 0 || all[len(all)-1].algorithm != route.Algorithm {
			all = append(all, stretch{algorithm: route.Algorithm, first: bytes})
		}
		all[len(all)-1].last = bytes
	}
	return all, nil
}

func (o *options) memory() string {
	switch {
	case o.gpus == 0 && o.register == 0:
		return "host, ordinary slices"
	case o.gpus == 0:
		return "host, comm.Alloc"
	case o.register == 0:
		return "device, cuMemAlloc"
	case o.registers():
		return "device, cuMemAlloc with comm.Register"
	}
	return "device, comm.AllocDevice"
}
