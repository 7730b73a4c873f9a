package comm

import (
	"fmt"
	"math"
	"reflect"
	"unsafe"

	"github.com/goccl/goccl/kernels"
)

// DataType is the type of a buffer's elements.
type DataType = kernels.Type

// The element types.
const (
	TypeInt8     = kernels.Int8
	TypeUint8    = kernels.Uint8
	TypeInt16    = kernels.Int16
	TypeUint16   = kernels.Uint16
	TypeInt32    = kernels.Int32
	TypeUint32   = kernels.Uint32
	TypeInt64    = kernels.Int64
	TypeUint64   = kernels.Uint64
	TypeFloat16  = kernels.Float16
	TypeBFloat16 = kernels.BFloat16
	TypeFloat32  = kernels.Float32
	TypeFloat64  = kernels.Float64

	TypeFloat8E4M3 = kernels.Float8E4M3
	TypeFloat8E5M2 = kernels.Float8E5M2
)

// Op is a reduction.
type Op = kernels.Op

// The reductions.
const (
	Sum  = kernels.Sum
	Prod = kernels.Prod
	Min  = kernels.Min
	Max  = kernels.Max
	Avg  = kernels.Avg

	// And, Or and Xor are bitwise, and for integers only.
	And = kernels.And
	Or  = kernels.Or
	Xor = kernels.Xor

	// Scaled is the Kind of every [ScaledSum].
	Scaled = kernels.Scaled
)

// ScaledSum returns the reduction that sums floating-point elements and
// multiplies the sum by factor, before it is rounded to the element type. The
// factor must be finite, and the same on all ranks.
func ScaledSum(factor float64) Op { return kernels.ScaledSum(factor) }

// Number is a Go type that can be reduced.
type Number interface {
	~int8 | ~uint8 | ~int16 | ~uint16 | ~int32 | ~uint32 | ~int64 | ~uint64 | ~int | ~uint | ~float32 | ~float64
}

// Buffer is a view of elements in host or device memory. Making one copies and
// allocates nothing. If its description is wrong, the call that gets it says so.
type Buffer struct {
	host    unsafe.Pointer
	address uintptr // on the device
	count   int
	about   about
}

// about is one field, so that a Buffer is small enough to stay in registers.
type about struct {
	dataType DataType
	device   bool
	flaw     flaw
}

type flaw uint8

const (
	raggedBytes flaw = iota + 1
	badRange
)

var typeOfKind = [...]DataType{
	reflect.Int8: TypeInt8, reflect.Uint8: TypeUint8, reflect.Int16: TypeInt16, reflect.Uint16: TypeUint16,
	reflect.Int32: TypeInt32, reflect.Uint32: TypeUint32, reflect.Int64: TypeInt64, reflect.Uint64: TypeUint64,
	reflect.Int: TypeInt64, reflect.Uint: TypeUint64, reflect.Float32: TypeFloat32, reflect.Float64: TypeFloat64,
}

// Only 64-bit platforms are supported: int is int64, and counts exceed 2^31.
const _ int = math.MaxInt64

func hostBuffer[T Number](s []T, t DataType) Buffer {
	return Buffer{host: unsafe.Pointer(unsafe.SliceData(s)), count: len(s), about: about{dataType: t}}
}

// Slice views a slice of numbers. Elements whose underlying type is uint16 are
// integers here: see [Float16] and [BFloat16].
func Slice[T Number](s []T) Buffer { return hostBuffer(s, typeOfKind[reflect.TypeFor[T]().Kind()]) }

// Float16 views the bits of IEEE 754 half-precision numbers.
func Float16[T ~uint16](bits []T) Buffer { return hostBuffer(bits, TypeFloat16) }

// BFloat16 views the bits of bfloat16 numbers.
func BFloat16[T ~uint16](bits []T) Buffer { return hostBuffer(bits, TypeBFloat16) }

// Float8E4M3 views the bits of 8-bit floats with 3 bits of fraction and no
// infinity, such as CUDA's __nv_fp8_e4m3. Results saturate at ±448.
func Float8E4M3[T ~uint8](bits []T) Buffer { return hostBuffer(bits, TypeFloat8E4M3) }

// Float8E5M2 views the bits of 8-bit floats with 2 bits of fraction, such as
// CUDA's __nv_fp8_e5m2. Results other than those of Min and Max saturate at ±57344.
func Float8E5M2[T ~uint8](bits []T) Buffer { return hostBuffer(bits, TypeFloat8E5M2) }

// Bytes views host memory whose type is known only at run time.
func Bytes(data []byte, t DataType) Buffer {
	b := hostBuffer(data, t)
	if size := t.Size(); size > 0 {
		if b.count /= size; len(data)%size != 0 {
			b.about.flaw = raggedBytes
		}
	}
	return b
}

// Device views count elements at any CUDA pointer, whoever allocated it.
func Device[P ~uintptr | ~uint64 | unsafe.Pointer](ptr P, count int, t DataType) Buffer {
	return Buffer{address: uintptr(ptr), count: count, about: about{dataType: t, device: true}}
}

// Len returns the number of elements.
func (b Buffer) Len() int { return b.count }

// Type returns the type of the elements.
func (b Buffer) Type() DataType { return b.about.dataType }

// OnDevice reports whether b came from [Device] or [AllocDevice].
func (b Buffer) OnDevice() bool { return b.about.device }

// Pointer returns the address of the first element.
func (b Buffer) Pointer() uintptr { return uintptr(b.host) + b.address }

// Range returns the elements from index from up to, but not including, to.
func (b Buffer) Range(from, to int) Buffer {
	switch offset := from * b.Type().Size(); {
	case from < 0 || from > to || to > b.count:
		b.about.flaw = badRange
	case b.OnDevice():
		b.address += uintptr(offset)
	case from < to: // a pointer past the end would keep a stranger alive
		b.host = unsafe.Add(b.host, offset)
	}
	b.count = to - from
	return b
}

func (b Buffer) size() int { return b.count * b.Type().Size() }

func (b Buffer) bytes() []byte { return unsafe.Slice((*byte)(b.host), b.size()) }

// maxCount keeps byte counts, and the arithmetic on them, far from overflow.
const maxCount = 1 << 48

func (b Buffer) valid() bool {
	return b.about.flaw == 0 && b.Type().Valid() && uint(b.count) <= maxCount
}

func (b Buffer) whyInvalid() string {
	switch {
	case b.about.flaw == raggedBytes:
		return fmt.Sprintf("has a length that is not a multiple of %v's %d bytes", b.Type(), b.Type().Size())
	case b.about.flaw == badRange:
		return "is a Range outside its buffer"
	case b == Buffer{}:
		return "is the zero Buffer; make one with Slice or Device"
	case !b.Type().Valid():
		return fmt.Sprintf("has the unknown element %v", b.Type())
	}
	return fmt.Sprintf("has a count of %d", b.count)
}

func (b Buffer) memory() string {
	if b.OnDevice() {
		return "device"
	}
	return "host"
}
