package comm_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/goccl/goccl/comm"
)

func TestAbortTellsAllRanksWhyAndLetsThemShrink(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), jobLimit)
	defer cancel()
	comms, err := comm.InitAll(ctx, 3)
	if err != nil {
		t.Fatal(err)
	}
	why := errors.New("the disk is full")
	var ranks sync.WaitGroup
	for rank, c := range comms {
		ranks.Go(func() {
			defer c.Close()
			if rank == 1 {
				c.Abort(why)
				c.Abort(nil)
			}
			err := c.Barrier(ctx)
			if at, ok := errors.AsType[*comm.RankError](err); !ok || at.Rank != 1 || !strings.Contains(err.Error(), why.Error()) || rank == 1 && !errors.Is(err, why) {
				t.Errorf("rank %d: %v", rank, err)
			}
			rest, err := c.Shrink(ctx)
			if err = errors.Join(err, rest.Barrier(ctx), rest.Close()); err != nil || rest.Size() != 3 {
				t.Errorf("rank %d goes on among %d: %v", rank, rest.Size(), err)
			}
		})
	}
	ranks.Wait()
}
