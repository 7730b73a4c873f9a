package comm_test

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"testing"

	"github.com/goccl/goccl/comm"
)

// checkedSum reduces count elements that differ from rank to rank and along the buffer.
func checkedSum(ctx context.Context, r *comm.Comm, count int) error {
	data := make([]int32, count)
	for i := range data {
		data[i] = int32(i ^ r.Rank())
	}
	if err := r.AllReduce(ctx, comm.Slice(data), comm.Slice(data), comm.Sum); err != nil {
		return err
	}
	for i, got := range data {
		var want int32
		for peer := range r.Size() {
			want += int32(i ^ peer)
		}
		if got != want {
			return fmt.Errorf("element %d of %d is %d, want %d", i, count, got, want)
		}
	}
	return nil
}

// countedStartUp holds what joining and a first call have cost a rank to multiples of
// log N. Only a host's first rank hears from all of its host.
func countedStartUp(r *rank, summed func()) error {
	if err := checkedSum(r.ctx, r.Comm, 256); err != nil {
		return err
	}
	summed()
	links, err := r.Traffic(r.ctx, false)
	counts, log := r.ControlCounts(), bits.Len(uint(r.Size()-1))
	hosts := map[string]bool{}
	for _, env := range r.RankEnv {
		hosts[env["NCCL_HOSTID"]] = true
	}
	if counts.Rounds > 4*log || counts.Connections > 2*log || counts.Messages > 60*log+4*r.Size()/len(hosts) || len(links) > 2*log {
		err = fmt.Errorf("%+v and %d data links, where log N is %d", counts, len(links), log)
	}
	// No rank leaves, which reroutes messages, before all have counted.
	return errors.Join(err, checkedSum(r.ctx, r.Comm, 256))
}

var startUp = scenario("start-up", func(r *rank) error { return countedStartUp(r, func() {}) })

// onPretendedHosts deals a job's ranks to pretended hosts, as the rig deals them to processes.
func onPretendedHosts(scenario string, ranks, hosts int) job {
	j := job{Scenario: scenario, Ranks: ranks, RankEnv: map[int]settings{}}
	for r := range ranks {
		j.RankEnv[r] = settings{"NCCL_HOSTID": fmt.Sprint(r % hosts)}
	}
	return j
}

func TestStartUpCostGrowsAsLogN(t *testing.T) {
	asProcesses(t, 2, nil, onPretendedHosts(startUp, 128, 128))
}
