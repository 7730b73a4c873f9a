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
		{"and", job{Int16, And, 2}, []uint64{0xff0c, 0x800a}, 0x8008},
		{"or", job{Uint8, Or, 2}, []uint64{0x0c, 0x8a}, 0x8e},
		{"xor", job{Int64, Xor, 3}, []uint64{minus, 0x0c, 0x0a}, minus - 6},
		{"16+1+1 is narrowed once", job{Float8E4M3, Sum, 3}, []uint64{0x58, 0x38, 0x38}, 0x59},
		{"448+448 saturates", job{Float8E4M3, Sum, 2}, []uint64{0x7e, 0x7e}, 0x7e},
		{"448+448-448 does not", job{Float8E4M3, Sum, 3}, []uint64{0x7e, 0x7e, 0xfe}, 0x7e},
		{"infinity saturates", job{Float8E5M2, Sum, 2}, []uint64{0xfc, 0x3c}, 0xfb},
		{"infinities cancel to NaN", job{Float8E5M2, Sum, 2}, []uint64{0xfc, 0x7c}, nan8},
		{"greatest is infinite", job{Float8E5M2, Max, 2}, []uint64{0x7c, 0x3c}, 0x7c},
		{"the one NaN", job{Float8E4M3, Min, 2}, []uint64{0xfe, 0xff}, nan8},
		{"scaled before narrowing", job{Float16, ScaledSum(0.5), 2}, []uint64{0x7bff, 0x7bff}, 0x7bff},
		{"one source is scaled", job{Float32, ScaledSum(-2), 1}, []uint64{0x3f800000}, 0xc0000000},
		{"the factor is rounded first", job{Float32, ScaledSum(1 + 0x1p-24), 1}, []uint64{0x3fc00000}, 0x3fc00000},
		{"the whole factor", job{Float64, ScaledSum(1 + 0x1p-52), 1}, []uint64{0x3ff << 52}, 0x3ff<<52 + 1},
		{"zero factor", job{Float32, ScaledSum(0), 1}, []uint64{0xbf800000}, 0x80000000},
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

func TestEveryPairOf8BitFloats(t *testing.T) {
	var left, right []uint64
	for i := range uint64(1 << 16) {
		left, right = append(left, i>>8), append(right, i&0xff)
	}
	eachTier(t, func(t *testing.T) {
		for typ, op := range reductions() {
			if typ.Float() && typ.Size() == 1 {
				job{typ, op, 3}.checkValues(t, 0, left, right)
			}
		}
	})
}

func TestNarrowingTo8Bits(t *testing.T) {
	// Every value of either format, and every tie between two, is a multiple of 1<<19.
	var edges []uint64
	for bits := uint64(0); bits < 1<<32; bits += 1 << 19 {
		edges = append(edges, bits-1, bits, bits+1)
	}
	eachTier(t, func(t *testing.T) {
		job{Float8E4M3, Sum, 1}.checkValues(t, 1, edges)
		job{Float8E5M2, Sum, 1}.checkValues(t, 1, edges)
	})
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
