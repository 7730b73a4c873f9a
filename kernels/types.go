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
	Float8E4M3
	Float8E5M2
	typeEnd
)

var typeNames = [typeEnd]string{
	"", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
	"float16", "bfloat16", "float32", "float64", "float8e4m3", "float8e5m2",
}

var typeSizes = [typeEnd]uint8{0, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1}

// Types lists the element types.
func Types() []Type { return upTo(typeEnd) }

// upTo lists the values from 1 that are less than end.
func upTo[T Type | Op](end T) []T {
	all := make([]T, end-1)
	for i := range all {
		all[i] = T(i + 1)
	}
	return all
}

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
