package harness

import (
	"math"
	"math/big"
	"math/rand/v2"
	"testing"

	"github.com/x448/float16"

	"github.com/goccl/goccl/comm"
)

var ops = []comm.Op{comm.Sum, comm.Prod, comm.Min, comm.Max, comm.Avg, MulSum}

func eachTypeAndOp(visit func(comm.DataType, comm.Op)) {
	for typ := comm.TypeInt8; typ.Valid(); typ++ {
		for _, op := range ops {
			if op != MulSum || typ.Float() {
				visit(typ, op)
			}
		}
	}
}

func decodeFloat(t comm.DataType, bits uint64) float64 {
	switch t {
	case comm.TypeFloat8E5M2: // the high byte of a float16
		return decodeFloat(comm.TypeFloat16, bits<<8)
	case comm.TypeFloat8E4M3: // in a float16, whose exponent has a bias of 8 more
		return 256 * decodeFloat(comm.TypeFloat16, bits&0x80<<8|bits&0x7f<<7)
	case comm.TypeFloat16:
		return float64(float16.Frombits(uint16(bits)).Float32())
	case comm.TypeBFloat16:
		return float64(math.Float32frombits(uint32(bits << 16)))
	case comm.TypeFloat32:
		return float64(math.Float32frombits(uint32(bits)))
	}
	return math.Float64frombits(bits)
}

// reduceFloats rounds to the type after every step, which is the worst that a library may do.
func reduceFloats(d data, inputs []uint64) uint64 {
	result := decodeFloat(d.typ, inputs[0])
	for _, bits := range inputs[1:] {
		x := decodeFloat(d.typ, bits)
		next := map[comm.Op]float64{comm.Sum: result + x, MulSum: result + x, comm.Avg: result + x, comm.Prod: result * x, comm.Min: min(result, x), comm.Max: max(result, x)}
		result = decodeFloat(d.typ, floatBits(d.typ, next[d.op]))
	}
	if d.op == comm.Avg {
		result /= float64(d.ranks)
	}
	if d.op == MulSum {
		result *= 0.5
	}
	return floatBits(d.typ, result)
}

// reduceIntegers wraps only products and the result, so it shows an average whose sum would wrap.
func reduceIntegers(d data, inputs []uint64) uint64 {
	width := uint(8 * d.typ.Size())
	modulus := new(big.Int).Lsh(big.NewInt(1), width)
	var result *big.Int
	for _, bits := range inputs {
		x := new(big.Int).SetUint64(bits)
		if d.typ.Signed() && bits>>(width-1) == 1 {
			x.Sub(x, modulus)
		}
		switch {
		case result == nil, d.op == comm.Min && x.Cmp(result) < 0, d.op == comm.Max && x.Cmp(result) > 0:
			result = x
		case d.op == comm.Prod:
			result.Mod(result.Mul(result, x), modulus)
		case d.op == comm.Sum, d.op == comm.Avg:
			result.Add(result, x)
		}
	}
	if d.op == comm.Avg {
		result.Quo(result, big.NewInt(int64(d.ranks)))
	}
	return result.Mod(result, modulus).Uint64()
}

func TestResultsAreExactInAnyOrder(t *testing.T) {
	const count = 16
	random := rand.New(rand.NewPCG(1, 2))
	for _, ranks := range []int{1, 2, 3, 8, 33, 300, 2500} {
		eachTypeAndOp(func(typ comm.DataType, op comm.Op) {
			d, size := data{typ, op, ranks, random.Uint64N(1000)}, typ.Size()
			want, distinct := d.elements(Reduced, period-count/2, count), map[uint64]bool{}
			for i := range count {
				var inputs []uint64
				for _, rank := range random.Perm(ranks) {
					inputs = append(inputs, element(d.elements(rank, period-count/2+i, 1), size))
				}
				oracle := reduceIntegers
				if typ.Float() {
					oracle = reduceFloats
				}
				got := oracle(d, inputs)
				if got != element(want[i*size:], size) {
					t.Fatalf("%+v, element %d: got %#x, want %#x", d, i, got, element(want[i*size:], size))
				}
				distinct[got] = true
			}
			if ranks <= 8 && len(distinct) < min(count/4, precision(typ)) {
				t.Errorf("%+v has only %d distinct results", d, len(distinct))
			}
		})
	}
}

func TestFloat8Bits(t *testing.T) {
	for _, typ := range []comm.DataType{comm.TypeFloat8E4M3, comm.TypeFloat8E5M2} {
		for bits := range uint64(0x7b) {
			x, above := decodeFloat(typ, bits), decodeFloat(typ, bits+1)
			if floatBits(typ, x) != bits || floatBits(typ, -x) != bits|0x80 || floatBits(typ, (x+above)/2) != (bits+1)&^1 {
				t.Errorf("%v: %#x, which is %v, is not encoded as itself or does not round to even", typ, bits, x)
			}
		}
	}
}

func TestOnlyFloatAveragesHaveSlack(t *testing.T) {
	eachTypeAndOp(func(typ comm.DataType, op comm.Op) {
		d, size := data{typ, op, 3, 1}, typ.Size()
		want := make([]byte, 3*size)
		got := make([]byte, 3*size)
		got[0], got[size], got[2*size] = 1, 2, 3
		wrong := 3
		if typ.Float() && op == comm.Avg {
			wrong = 1
		}
		if n := countWrong(got, want, size, d.slack(Reduced)); n != wrong {
			t.Errorf("%v %v: %d wrong, want %d", typ, op, n, wrong)
		}
		if n := countWrong(got, want, size, d.slack(0)); n != 3 {
			t.Errorf("%v %v: %d changed inputs, want 3", typ, op, n)
		}
	})
}
