package perf

import (
	"context"
	"math"
	"slices"

	"github.com/goccl/goccl/bench/internal/harness"
)

// A spread is the times of single iterations, in microseconds per call on the slowest rank.
type spread struct {
	Skipped   int       `json:"skipped_iterations"` // in Times, but not in the other figures
	Min       float64   `json:"min_us"`
	Max       float64   `json:"max_us"`
	Mean      float64   `json:"avg_us"`
	P50       float64   `json:"p50_us"`
	P95       float64   `json:"p95_us"`
	P99       float64   `json:"p99_us"`
	Deviation float64   `json:"stdev_us"`
	Variation float64   `json:"cv_pct"`
	Times     []float64 `json:"times_us"`
}

// measureEach returns nil without -I. It is a pass of its own, so that reading
// the clock and waiting for the GPU leave the other columns as they are.
func (b *benchmark) measureEach(ctx context.Context, r *harness.Rank, c harness.Case) (*spread, error) {
	if b.perIteration == 0 {
		return nil, nil
	}
	times, err := r.TimeEach(ctx, c, b.method())
	if err != nil {
		return nil, err
	}
	for i := range times {
		times[i] /= float64(b.aggregated)
	}
	return newSpread(times, b.skip), nil
}

func newSpread(times []float64, skip int) *spread {
	sorted := slices.Sorted(slices.Values(times[skip:]))
	nearestRank := func(percent int) float64 { return sorted[(len(sorted)*percent-1)/100] }
	s := &spread{
		Skipped: skip, Times: times, Min: sorted[0], Max: nearestRank(100), Mean: mean(sorted),
		P50: nearestRank(50), P95: nearestRank(95), P99: nearestRank(99),
	}
	squares := 0.0
	for _, t := range sorted {
		squares += (t - s.Mean) * (t - s.Mean)
	}
	if s.Deviation = math.Sqrt(squares / float64(len(sorted))); s.Mean > 0 {
		s.Variation = 100 * s.Deviation / s.Mean
	}
	return s
}
