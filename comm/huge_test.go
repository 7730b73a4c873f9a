package comm_test

import (
	"fmt"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

var hugeCount = scenario("huge count", func(r *rank) error {
	const count = 1<<31 + 4099
	piece := call{dataType: comm.TypeInt8, op: comm.Sum, count: period << 14}
	return r.with(count, func(w *workspace) (err error) {
		m, input, result := w.pick(r.Rank() == 0), piece.input(r.Rank()), piece.result(r.Size())
		for at := 0; at < count && err == nil; at += piece.count {
			err = m.write(at, input[:min(piece.count, count-at)])
		}
		if b := m.buffer(0, count, piece.dataType); err == nil {
			err = r.AllReduce(r.ctx, b, b, piece.op)
		}
		for at := 0; at < count && err == nil; at += piece.count {
			err = m.expect(fmt.Sprint("the piece at ", at), at, result[:min(piece.count, count-at)])
		}
		return err
	})
})

func TestHugeCountOnDevice(t *testing.T) {
	if cudatest.Require(t) {
		t.Skip("needs a real GPU")
	}
	asGoroutines(t, job{Scenario: hugeCount, Ranks: 2, Device: true})
}
