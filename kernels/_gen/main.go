// Command _gen writes the amd64 assembly of package kernels.
//
// Every kernel is the one loop of loop.go around a few operations from
// integer.go, float.go or float8.go. The assembly has a single entry point, which jumps
// through a table of kernels.
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// A tier is an instruction set.
type tier struct {
	name  string
	bytes int // in a vector
}

// An element describes a kernels.Type.
type element struct {
	name     string
	size     int
	signed   bool
	fraction int // bits in a float's fraction; 0 for integers
}

// The table of kernels follows these orders, as do the constants of package kernels.
var (
	tiers    = []tier{{"avx2", 32}, {"avx512", 64}}
	elements = []element{
		{"int8", 1, true, 0}, {"uint8", 1, false, 0}, {"int16", 2, true, 0}, {"uint16", 2, false, 0},
		{"int32", 4, true, 0}, {"uint32", 4, false, 0}, {"int64", 8, true, 0}, {"uint64", 8, false, 0},
		{"float16", 2, true, 10}, {"bfloat16", 2, true, 7}, {"float32", 4, true, 23}, {"float64", 8, true, 52},
		{"float8e4m3", 1, true, 3}, {"float8e5m2", 1, true, 2},
	}
	reductions = []string{"sum", "prod", "min", "max", "avg", "and", "or", "xor", "scaled"}
)

// asm collects the file.
var asm = build.NewContext()

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: _gen FILE")
	}
	if err := generate(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func generate(path string) error {
	asm.ConstraintExpr("!noasm")
	emitEntry()
	emitTable(emitKernels())
	emitConstants()

	file, err := asm.Result()
	if err != nil {
		return err
	}
	file.Includes = append(file.Includes, "go_asm.h")
	if err := pass.Compile.Execute(file); err != nil {
		return err
	}
	text, err := printer.NewGoAsm(printer.Config{Name: "kernels/_gen"}).Print(file)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o644)
}

// emitEntry writes the function that Go calls. It loads the registers that
// every kernel needs, and the kernel returns straight to the caller.
func emitEntry() {
	asm.Function("reduceVector")
	asm.Attributes(attr.NOSPLIT)
	asm.SignatureExpr("func(r, p *struct{}, from, to, streamed int)")
	asm.Load(asm.Param("r"), reducer)
	asm.Load(asm.Param("p"), thePass)
	asm.Load(asm.Param("from"), index)
	asm.Load(asm.Param("to"), limit)
	asm.Load(asm.Param("streamed"), scratch)
	asm.MOVQ(passField("Dsts"), dsts)
	asm.MOVQ(passField("Srcs"), srcs)
	pointPast(dsts, streamedEnd)
	asm.MOVQ(passField("Dsts").Offset(lenOffset), scratch)
	pointPast(dsts, dstsEnd)
	asm.MOVQ(passField("Srcs").Offset(lenOffset), scratch)
	pointPast(srcs, srcsEnd)
	asm.MOVBQZX(reducerField("kind+kind_kernel"), scratch)
	avoidMasksIfTiny()
	asm.LEAQ(static("kernels"), buffer)
	asm.MOVQ(operand.Mem{Base: buffer, Index: scratch, Scale: 8, Disp: -8}, buffer)
	jumpTo(buffer)
}

// avoidMasksIfTiny moves the table position in scratch to AVX2 for one or two
// elements, which are as fast one by one. A masked load fetches every cache line
// under its vector, and the line after a tiny message is often another core's.
func avoidMasksIfTiny() {
	const tinyElements = 2
	perTier := operand.U8(len(elements) * len(reductions))
	asm.CMPQ(limit, operand.U8(tinyElements))
	asm.JGT(operand.LabelRef("dispatch"))
	asm.CMPQ(scratch, perTier)
	asm.JLE(operand.LabelRef("dispatch"))
	asm.SUBQ(perTier, scratch)
	asm.Label("dispatch")
}

// emitKernels writes each distinct kernel once and returns the table's rows.
func emitKernels() (table []string) {
	written := map[string]bool{}
	for _, t := range tiers {
		for _, e := range elements {
			for _, op := range reductions {
				name := kernelName(t, e, op)
				if name != "" && !written[name] {
					written[name] = true
					emitKernel(name, t, e, op)
				}
				table = append(table, name)
			}
		}
	}
	return table
}

// kernelName is empty if op does not support e.
func kernelName(t tier, e element, op string) string {
	name, integer, isBitwise := e.name, e.fraction == 0, bitwise(op) != nil
	switch {
	case integer && op == "scaled", !integer && isBitwise:
		return ""
	case integer && (op == "sum" || op == "prod" || isBitwise): // these ignore the sign
		name = fmt.Sprintf("uint%d", 8*e.size)
	}
	return fmt.Sprintf("%s_%s_%s<>", op, name, t.name)
}

func emitTable(kernels []string) {
	asm.StaticGlobal("kernels")
	asm.DataAttributes(attr.RODATA | attr.NOPTR)
	for _, name := range kernels {
		if name == "" {
			asm.AppendDatum(operand.U64(0))
		} else {
			asm.AppendDatum(address{function: name})
		}
	}
}

// An address is a datum that points to a function, which avo cannot express.
type address struct {
	operand.U64
	function string
}

func (a address) Asm() string { return "$·" + a.function + "(SB)" }

func static(name string) operand.Mem { return operand.NewDataAddr(operand.NewStaticSymbol(name), 0) }

func reducerField(name string) operand.Mem { return field(reducer, "Reducer_"+name) }
func passField(name string) operand.Mem    { return field(thePass, "Pass_"+name) }

// field addresses a struct's field by an offset that go_asm.h defines.
func field(base reg.Register, offset string) operand.Mem {
	return operand.Mem{Symbol: operand.Symbol{Name: offset}, Base: base}
}
