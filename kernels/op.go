package kernels

import (
	"math"
	"strconv"
)

// Op is a reduction: one of the constants, or the result of [ScaledSum]. The
// zero value is not one.
//
// A scaled sum is the complement of its factor's bits. The constants are the
// complements of NaNs, so the two never meet.
type Op uint64

// The reductions.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	Avg
	// And, Or and Xor are bitwise, and for integers only.
	And
	Or
	Xor
	// Scaled is the Kind of every ScaledSum. By itself it has the factor 1.
	Scaled
	opEnd
)

// maxNamed is the greatest Op that carries no factor.
const maxNamed Op = math.MaxUint32

var opNames = [opEnd]string{"", "sum", "prod", "min", "max", "avg", "and", "or", "xor", "scaledsum"}

// Ops lists the named reductions. [Supports] tells which types each takes.
func Ops() []Op { return upTo(opEnd) }

// ScaledSum returns the reduction that sums floating-point elements and
// multiplies the sum by factor, which must be finite.
func ScaledSum(factor float64) Op {
	if math.IsNaN(factor) {
		factor = math.NaN() // some other NaNs would be taken for constants
	}
	return Op(^math.Float64bits(factor))
}

// Kind returns Scaled for the result of [ScaledSum], and otherwise op itself.
func (op Op) Kind() Op {
	if op > maxNamed {
		return Scaled
	}
	return op
}

// Factor returns what [ScaledSum] was given, or 1 for any other reduction.
func (op Op) Factor() float64 {
	if op > maxNamed {
		return math.Float64frombits(^uint64(op))
	}
	return 1
}

// Valid reports whether op is one of the constants, or has a finite factor.
func (op Op) Valid() bool {
	const exponent = 0x7ff << 52
	return op-1 < opEnd-1 || op&exponent != 0
}

// Bitwise reports whether op is And, Or or Xor.
func (op Op) Bitwise() bool { return op >= And && op <= Xor }

func (op Op) String() string {
	switch {
	case op > maxNamed:
		return opNames[Scaled] + "(" + strconv.FormatFloat(op.Factor(), 'g', -1, 64) + ")"
	case !op.Valid():
		return "op(" + strconv.FormatUint(uint64(op), 10) + ")"
	}
	return opNames[op]
}

// Supports reports whether t and op are valid, and op can reduce t.
func Supports(t Type, op Op) bool {
	return t.Valid() && (op-1 < Avg || op.Valid() && op.Bitwise() != t.Float())
}

// Accumulator returns the type in which partial results are held and sent.
func Accumulator(t Type, op Op) Type {
	switch {
	case op == Min || op == Max:
		return t
	case t.Float() && t != Float64:
		return Float32
	case op == Avg && t < Int64:
		return Int64
	}
	return t
}
