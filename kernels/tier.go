package kernels

// A tier is an instruction set. A CPU that has one has all the lower ones.
type tier uint8

const (
	tierGo tier = iota
	tierAVX2
	tierAVX512
)

// active is the tier that new Reducers use.
var active = bestTier()

// Tier names the instruction set in use: "avx512", "avx2" or "go".
func Tier() string { return active.String() }

func (ti tier) String() string { return [...]string{"go", "avx2", "avx512"}[ti] }

// kernel returns a position in the assembly's table, which is ordered by tier,
// type and kind of reduction, and counts from 1. It is 0 for portable Go.
func (ti tier) kernel(t Type, op Op) uint8 {
	if ti == tierGo {
		return 0
	}
	const types, ops = uint8(typeEnd - 1), uint8(opEnd - 1)
	const _ = uint8(tierAVX512) * types * ops // the last position must fit
	return (uint8(ti-1)*types+uint8(t-1))*ops + uint8(op)
}
