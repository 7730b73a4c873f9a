package kernels

import (
	"math"
	"math/rand/v2"
	"testing"
)

// These answers are worked out by hand, so they hold the reference to the rules too.
func TestKnownResults(t *testing.T) {
	const minus = math.MaxUint64 // minus-n+1 is -n
	cases := []struct {
		name    string
		job     job
		sources []uint64
		want    uint64
	}{
		{"sum wraps", job{Int8, Sum, 2}, []uint64{127, 1}, 0x80},
		{"mean does not wrap", job{Uint8, Avg, 3}, []uint64{255, 255, 254}, 254},
		{"mean truncates toward zero", job{Int32, Avg, 2}, []uint64{minus - 6, 0}, 0xfffffffd},
		{"64-bit mean wraps", job{Uint64, Avg, 2}, []uint64{minus, 5}, 2},
		{"left to right", job{Float32, Sum, 3}, []uint64{0x4b800000, 0x3f800000, 0x3f800000}, 0x4b800000},
		{"one narrowing", job{Float16, Sum, 3}, []uint64{0x6800, 0x3c00, 0x3c00}, 0x6801},
		{"true division", job{Float32, Avg, 3}, []uint64{0x40a00000, 0, 0}, 0x3fd55555},
		{"largest mean", job{BFloat16, Avg, 3}, []uint64{0x7f7f, 0x7f7f, 0x7f7f}, 0x7f7f},
		{"denormal mean", job{BFloat16, Avg, 3}, []uint64{1, 1, 1}, 1},
		{"least zero", job{Float16, Min, 2}, []uint64{0, 0x8000}, 0x8000},
		{"greatest zero", job{Float64, Max, 2}, []uint64{0, 1 << 63}, 0},
		{"NaN beats infinity", job{Float32, Max, 2}, []uint64{0xff800001, 0x7f800000}, nan32},
		{"new NaN", job{BFloat16, Sum, 2}, []uint64{0x7f80, 0xff80}, nan16},
	}
	eachTier(t, func(t *testing.T) {
		for _, c := range cases {
			p := Pass{Dsts: [][]byte{make([]byte, 8)}, Count: 1}
			for _, bits := range c.sources {
				p.Srcs = append(p.Srcs, encode(c.job.t, bits))
			}
			c.job.check(t, &p)
			if got := getBits(p.Dsts[0], c.job.t, 0); got != c.want {
				t.Errorf("%s: got %#x, want %#x", c.name, got, c.want)
			}
		}
	})
}

func TestEveryPairOfSpecialValues(t *testing.T) {
	eachTier(t, func(t *testing.T) {
		for typ, op := range reductions() {
			j := job{typ, op, 3}
			for wide := range 3 {
				var left, right []uint64
				for _, a := range specialBits(j.typeIf(wide > 0)) {
					for _, b := range specialBits(j.typeIf(wide > 1)) {
						left, right = append(left, a), append(right, b)
					}
				}
				j.checkValues(t, wide, left, right)
			}
		}
	})
}

func TestEvery16BitFloat(t *testing.T) {
	for _, typ := range []Type{Float16, BFloat16} {
		var all, shuffled, edges []uint64
		for i, k := range rand.New(rand.NewPCG(5, 0)).Perm(1 << 16) {
			bits := uint64(i)
			all, shuffled = append(all, bits), append(shuffled, uint64(k))
			// Rounding turns halfway to the next value, which after the largest is a step of the same size.
			x := toFloat(typ, bits)
			step := toFloat(typ, bits|1) - toFloat(typ, bits&^1)
			tie := fromFloat(Float32, x+step/2)
			edges = append(edges, fromFloat(Float32, x), tie-1, tie, tie+1)
		}
		t.Run(typ.String(), func(t *testing.T) {
			eachTier(t, func(t *testing.T) {
				job{typ, Sum, 1}.checkValues(t, 0, all)
				job{typ, Sum, 1}.checkValues(t, 1, edges)
				job{typ, Min, 2}.checkValues(t, 0, all, shuffled)
				job{typ, Max, 2}.checkValues(t, 0, all, shuffled)
			})
		})
	}
}

func TestIntegerDivisionIsExact(t *testing.T) {
	eachTier(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(6, 0))
		divisors := []int{math.MaxInt}
		for d := 1; d < math.MaxInt/2; d *= 2 {
			divisors = append(divisors, d, d+1, 2*d-1, d+rng.IntN(d))
		}
		for _, d := range divisors {
			sums := specialBits(Int64)
			for range 20 {
				multiple := rng.Uint64() >> rng.IntN(64) / uint64(d) * uint64(d)
				sums = append(sums, multiple-1, multiple, -multiple, 1-multiple)
			}
			for _, typ := range []Type{Int64, Uint64, Uint32} {
				job{typ, Avg, d}.checkValues(t, 1, sums)
			}
		}
	})
}

func TestAvgScale(t *testing.T) {
	for ranks, want := range map[int]float32{1: 1, 2: 0.5, 3: 0.25, 4: 0.25, 5: 0.125, 1025: 0x1p-11} {
		if got := AvgScale(BFloat16, ranks); got != want {
			t.Errorf("bfloat16 at %d ranks: got %v, want %v", ranks, got, want)
		}
		if got := AvgScale(Float16, ranks); got != 1 {
			t.Errorf("float16 at %d ranks: got %v, want 1", ranks, got)
		}
	}
}
