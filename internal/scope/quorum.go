package scope

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/control"
)

// Minority is Shrink's error on members that are too few to go on.
type Minority struct {
	Survivors []int
	// Uncertain are the members that may be alive and going on elsewhere.
	Uncertain []int
}

func (m Minority) Error() string {
	text := fmt.Sprintf("%s cannot reach %s, which may be going on without them",
		control.ListRanks(m.Survivors), control.ListRanks(m.Uncertain))
	if len(m.Survivors) == len(m.Uncertain) {
		text += " (a tie goes to the half with the lowest rank)"
	}
	return text
}

// prevails takes two ascending lists.
func prevails(survivors, uncertain []int) bool {
	return len(survivors) > len(uncertain) || len(survivors) == len(uncertain) && survivors[0] < uncertain[0]
}

// opposition returns the members that outvote the survivors, or nil if those may go on.
// A broken connection alone does not prove an exit, so where it matters the host is asked.
func (s *Scope) opposition(ctx context.Context, v view, survivors []int) []int {
	var uncertain []int
	for rank := range s.members {
		if v[rank] != 0 && v[rank]&void == 0 {
			uncertain = append(uncertain, rank)
		}
	}
	if prevails(survivors, uncertain) {
		return nil
	}
	ctx, enough := context.WithCancel(ctx)
	defer enough()
	var mu sync.Mutex
	var probes errgroup.Group
	probes.SetLimit(noticesAtOnce)
	for _, rank := range slices.Clone(uncertain) {
		if v[rank]&severed == 0 || ctx.Err() != nil {
			continue
		}
		probes.Go(func() error {
			if s.hub.plane.HasExited(ctx, s.JobRank(rank)) {
				mu.Lock()
				defer mu.Unlock()
				if uncertain = slices.DeleteFunc(uncertain, func(r int) bool { return r == rank }); prevails(survivors, uncertain) {
					enough()
				}
			}
			return nil
		})
	}
	if _ = probes.Wait(); prevails(survivors, uncertain) {
		return nil
	}
	return uncertain
}
