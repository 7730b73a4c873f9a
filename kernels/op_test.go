package kernels

import (
	"math"
	"slices"
	"testing"
)

func TestScaledSumCarriesAnyFiniteFactor(t *testing.T) {
	for _, factor := range []float64{0, math.Copysign(0, -1), 1, -0.1, math.SmallestNonzeroFloat64, math.MaxFloat64, -math.MaxFloat64} {
		op := ScaledSum(factor)
		if !op.Valid() || op.Kind() != Scaled || math.Float64bits(op.Factor()) != math.Float64bits(factor) {
			t.Errorf("%v: valid %t, kind %v, factor %v", factor, op.Valid(), op.Kind(), op.Factor())
		}
	}
}

func TestInvalidOps(t *testing.T) {
	likeSum := math.Float64frombits(^uint64(Sum))
	for _, op := range []Op{0, opEnd, maxNamed, ScaledSum(math.Inf(1)), ScaledSum(math.Inf(-1)), ScaledSum(math.NaN()), ScaledSum(likeSum)} {
		if op.Valid() || Supports(Float32, op) || Supports(Int32, op) {
			t.Errorf("%v is accepted", op)
		}
	}
}

func TestOpNames(t *testing.T) {
	for op, want := range map[Op]string{
		Xor: "xor", Scaled: "scaledsum", 99: "op(99)", ScaledSum(0.1): "scaledsum(0.1)", ScaledSum(math.Inf(-1)): "scaledsum(-Inf)",
	} {
		if got := op.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestSupports(t *testing.T) {
	for _, typ := range Types() {
		want := []Op{Sum, Prod, Min, Max, Avg, And, Or, Xor}
		if typ.Float() {
			want = []Op{Sum, Prod, Min, Max, Avg, Scaled}
		}
		got := slices.DeleteFunc(Ops(), func(op Op) bool { return !Supports(typ, op) })
		if !slices.Equal(got, want) || Supports(typ, ScaledSum(2)) != typ.Float() {
			t.Errorf("%v supports %v, want %v", typ, got, want)
		}
	}
	if Supports(0, Sum) || Supports(typeEnd, Sum) {
		t.Error("a type that is not valid supports Sum")
	}
}
