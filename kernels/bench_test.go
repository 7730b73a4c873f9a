package kernels

import (
	"fmt"
	"testing"
)

// The benchmarks' bytes are those read plus those written.

var benchSizes = []int{8, 64, 1 << 10, 8 << 10, 128 << 10, 2 << 20, 64 << 20}

// benchBuffers returns n buffers that start on cache lines. Their bytes make a
// normal number in every floating-point type.
func benchBuffers(n, size int) [][]byte {
	buffers := make([][]byte, n)
	for i := range buffers {
		buffers[i] = newGuarded(size, 0).data
	}
	return buffers
}

func benchReduce(b *testing.B, j job, srcs, dsts, size, streamed int) {
	b.Run(fmt.Sprintf("%v/%v/%dto%d/%dB/streamed%d", j.t, j.op.Kind(), srcs, dsts, size, streamed), func(b *testing.B) {
		r := NewReducer(j.t, j.op, j.ranks)
		p := Pass{Dsts: benchBuffers(dsts, size), Srcs: benchBuffers(srcs, size), Count: size / j.t.Size(), Streamed: streamed}
		b.SetBytes(int64((srcs + dsts) * size))
		for b.Loop() {
			r.Reduce(&p)
		}
	})
}

func BenchmarkSum(b *testing.B) {
	eachTier(b, func(b *testing.B) {
		for _, t := range []Type{Float32, BFloat16, Float16} {
			for _, fan := range [][2]int{{2, 1}, {2, 2}, {8, 8}} {
				for _, size := range benchSizes {
					benchReduce(b, job{t, Sum, fan[0]}, fan[0], fan[1], size, 0)
				}
				benchReduce(b, job{t, Sum, fan[0]}, fan[0], fan[1], benchSizes[len(benchSizes)-1], fan[1])
			}
		}
	})
}

func BenchmarkEveryReduction(b *testing.B) {
	eachTier(b, func(b *testing.B) {
		for t, op := range reductions() {
			benchReduce(b, job{t, op, 3}, 2, 1, 128<<10, 0)
		}
	})
}

func BenchmarkCopy(b *testing.B) {
	for _, size := range benchSizes {
		buffers := benchBuffers(2, size)
		dsts, src := buffers[1:], buffers[0]
		b.Run(fmt.Sprintf("%dB/memmove", size), func(b *testing.B) {
			b.SetBytes(int64(2 * size))
			for b.Loop() {
				copy(dsts[0], src)
			}
		})
		for streamed := range 2 {
			b.Run(fmt.Sprintf("%dB/streamed%d", size, streamed), func(b *testing.B) {
				b.SetBytes(int64(2 * size))
				for b.Loop() {
					Copy(dsts, src, streamed)
				}
			})
		}
	}
}

func BenchmarkNewReducer(b *testing.B) {
	for _, j := range []job{{Float32, Sum, 8}, {BFloat16, Avg, 8}, {Int32, Avg, 7}} {
		b.Run(fmt.Sprintf("%v/%v", j.t, j.op), func(b *testing.B) {
			for b.Loop() {
				NewReducer(j.t, j.op, j.ranks)
			}
		})
	}
}
