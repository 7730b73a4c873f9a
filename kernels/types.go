package kernels

import "strconv"

// Type is the type of a buffer's elements. The zero value is not a type.
type Type uint8

// The element types.
const (
	Int8 Type = iota + 1
	Uint8
	Int16
	Uint16
	Int32
	Uint32
	Int64
	Uint64
	Float16
	BFloat16
	Float32
	Float64
	typeEnd
)

var typeNames = [typeEnd]string{
	"", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
	"float16", "bfloat16", "float32", "float64",
}

var typeSizes = [typeEnd]uint8{0, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8}

// Valid reports whether t is one of the element types.
func (t Type) Valid() bool { return t > 0 && t < typeEnd }

// Size returns the bytes in one element, or 0 if t is not valid.
func (t Type) Size() int {
	if t >= typeEnd {
		return 0
	}
	return int(typeSizes[t])
}

// Float reports whether t is a floating-point type.
func (t Type) Float() bool { return t >= Float16 && t < typeEnd }

// Signed reports whether t is a signed integer type.
func (t Type) Signed() bool { return t == Int8 || t == Int16 || t == Int32 || t == Int64 }

func (t Type) String() string {
	if !t.Valid() {
		return "type(" + strconv.Itoa(int(t)) + ")"
	}
	return typeNames[t]
}

// Op is a reduction. The zero value is not one.
type Op uint8

// The reductions.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	Avg
	opEnd
)

var opNames = [opEnd]string{"", "sum", "prod", "min", "max", "avg"}

// Valid reports whether op is one of the reductions.
func (op Op) Valid() bool { return op > 0 && op < opEnd }

func (op Op) String() string {
	if !op.Valid() {
		return "op(" + strconv.Itoa(int(op)) + ")"
	}
	return opNames[op]
}

// Accumulator returns the type in which partial results are held and sent.
func Accumulator(t Type, op Op) Type {
	switch {
	case op == Min || op == Max:
		return t
	case t == Float16 || t == BFloat16:
		return Float32
	case op == Avg && t.Size() < 8 && !t.Float():
		return Int64
	}
	return t
}
