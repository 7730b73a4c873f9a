package cuda

import (
	"cmp"
	"embed"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unsafe"
)

//go:embed *.go
var goSource embed.FS

// TestHeader turns what the package assumes of cuda.h into static assertions,
// and compiles them against it.
func TestHeader(t *testing.T) {
	home := cmp.Or(os.Getenv("CUDA_HOME"), "/usr/local/cuda")
	headers, _ := filepath.Glob(filepath.Join(home, "include", "cuda.h"))
	more, _ := filepath.Glob(filepath.Join(home, "targets", "*", "include", "cuda.h"))
	if headers = append(headers, more...); len(headers) == 0 {
		t.Skipf("no cuda.h under %s: set CUDA_HOME", home)
	}
	if _, err := exec.LookPath("g++"); err != nil {
		t.Skip(err)
	}
	abi, err := goSource.ReadFile("abi.go")
	must(t, err)
	program := preamble
	for _, fact := range slices.Concat(constantFacts(t, string(abi)), layoutFacts(), callFacts(t, string(abi))) {
		program += fmt.Sprintf("static_assert(%s, %q);\n", fact, fact)
	}
	compiler := exec.Command("g++", "-std=c++17", "-fsyntax-only", "-include", headers[0], "-x", "c++", "-")
	compiler.Stdin = strings.NewReader(program)
	if messages, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, messages)
	}
}

// takes checks a call's shape, one letter per argument: r needs a pointer, and
// v needs anything that travels in an integer register.
const preamble = `
#include <cstddef>
#include <string_view>
#include <type_traits>
#define QUOTE(x) #x
#define EXPANDED(x) std::string_view(QUOTE(x))
template <class T> constexpr bool fits(char letter) {
  return std::is_pointer_v<T> || (letter == 'v' && (std::is_integral_v<T> || std::is_enum_v<T>));
}
template <class... A> constexpr bool takes(CUresult (*)(A...), std::string_view shape) {
  size_t i = 0;
  return shape.size() == sizeof...(A) && shape.size() <= 11 && (fits<A>(shape[i++]) && ...);
}
`

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func constantFacts(t *testing.T, abi string) (facts []string) {
	for _, m := range regexp.MustCompile(`(?m)^\t(\w+) += (\d+)(?: +// (\w+))?$`).FindAllStringSubmatch(abi, -1) {
		if m[3] == "" {
			t.Errorf("constant %s does not give its name in cuda.h", m[1])
		}
		facts = append(facts, m[3]+" == "+m[2])
	}
	if len(facts) == 0 {
		t.Error("found no constants")
	}
	return facts
}

func layoutFacts() (facts []string) {
	size := func(cType string, bytes uintptr) {
		facts = append(facts, fmt.Sprintf("sizeof(%s) == %d", cType, bytes))
	}
	field := func(cType, name string, offset, bytes uintptr) {
		facts = append(facts, fmt.Sprintf("offsetof(%s, %s) == %d", cType, name, offset))
		size(fmt.Sprintf("((%s*)0)->%s", cType, name), bytes)
	}
	var (
		d      Device
		l      location
		prop   allocationProp
		access accessDesc
		op     StreamOp
	)
	size("CUdevice", unsafe.Sizeof(d.handle))
	size("CUuuid", unsafe.Sizeof(d.UUID))
	size("CUdeviceptr", unsafe.Sizeof(Ptr(0)))
	size("CUmemGenericAllocationHandle", unsafe.Sizeof(Shared{}.handle))
	size("CUipcMemHandle", unsafe.Sizeof(IPCHandle{}))
	size("CUmemLocation", unsafe.Sizeof(l))
	field("CUmemLocation", "type", unsafe.Offsetof(l.kind), unsafe.Sizeof(l.kind))
	field("CUmemLocation", "id", unsafe.Offsetof(l.id), unsafe.Sizeof(l.id))
	size("CUmemAllocationProp", unsafe.Sizeof(prop))
	field("CUmemAllocationProp", "type", unsafe.Offsetof(prop.kind), unsafe.Sizeof(prop.kind))
	field("CUmemAllocationProp", "requestedHandleTypes", unsafe.Offsetof(prop.handleTypes), unsafe.Sizeof(prop.handleTypes))
	field("CUmemAllocationProp", "location", unsafe.Offsetof(prop.location), unsafe.Sizeof(prop.location))
	field("CUmemAllocationProp", "allocFlags.gpuDirectRDMACapable", unsafe.Offsetof(prop.forRDMA), unsafe.Sizeof(prop.forRDMA))
	size("CUmemAccessDesc", unsafe.Sizeof(access))
	field("CUmemAccessDesc", "location", unsafe.Offsetof(access.location), unsafe.Sizeof(access.location))
	field("CUmemAccessDesc", "flags", unsafe.Offsetof(access.flags), unsafe.Sizeof(access.flags))
	const params = "CUstreamBatchMemOpParams"
	size(params, unsafe.Sizeof(op))
	for _, member := range []string{"waitValue.", "writeValue."} {
		field(params, member+"operation", unsafe.Offsetof(op.operation), unsafe.Sizeof(op.operation))
		field(params, member+"address", unsafe.Offsetof(op.address), unsafe.Sizeof(op.address))
		field(params, member+"value", unsafe.Offsetof(op.value), 4)
		field(params, member+"value64", unsafe.Offsetof(op.value), unsafe.Sizeof(op.value))
		field(params, member+"flags", unsafe.Offsetof(op.flags), unsafe.Sizeof(op.flags))
	}
	return facts
}

// callFacts says that no symbol has a newer version behind a macro, and that
// every call in the package matches its prototype.
func callFacts(t *testing.T, abi string) (facts []string) {
	shapes := callShapes(t)
	declarations := regexp.MustCompile(`(\w+) += declare\("(\w+)"`).FindAllStringSubmatch(abi, -1)
	if len(declarations) != len(symbols) {
		t.Errorf("found %d of %d symbols", len(declarations), len(symbols))
	}
	for _, m := range declarations {
		variable, name := m[1], m[2]
		plain := strings.TrimSuffix(name, "_v2")
		facts = append(facts, fmt.Sprintf("EXPANDED(%s) == %q || EXPANDED(%[1]s) == %[1]q", plain, name))
		if name == cuIpcOpenMemHandle.name { // it goes through an adapter
			facts = append(facts, "std::is_same_v<decltype("+name+"), CUresult(CUdeviceptr*, CUipcMemHandle, unsigned)>")
		} else if len(shapes[variable]) == 0 {
			t.Errorf("found no call of %s", name)
		}
		for _, shape := range shapes[variable] {
			facts = append(facts, fmt.Sprintf("takes(%s, %q)", name, shape))
		}
	}
	return facts
}

// callShapes finds every call(symbol, ...) and symbol.run(ctx, ...), and gives
// the initials of the val and ref that make its arguments.
func callShapes(t *testing.T) map[string][]string {
	files, err := fs.Glob(goSource, "*.go")
	must(t, err)
	shapes := map[string][]string{}
	for _, name := range files {
		text, err := goSource.ReadFile(name)
		must(t, err)
		file, err := parser.ParseFile(token.NewFileSet(), name, text, 0)
		must(t, err)
		for node := range ast.Preorder(file) {
			c, ok := node.(*ast.CallExpr)
			if !ok || len(c.Args) == 0 || (lastName(c.Fun) != "call" && lastName(c.Fun) != "callBetweenLaunches" && lastName(c.Fun) != "run") {
				continue
			}
			symbol, shape := lastName(c.Args[0]), ""
			if lastName(c.Fun) == "run" {
				symbol = lastName(c.Fun.(*ast.SelectorExpr).X)
			}
			for _, argument := range c.Args[1:] {
				shape += lastName(argument)[:1]
			}
			shapes[symbol] = append(shapes[symbol], shape)
		}
	}
	return shapes
}

func lastName(e ast.Expr) string {
	switch e := e.(type) {
	case *ast.Ident:
		return e.Name
	case *ast.SelectorExpr:
		return e.Sel.Name
	case *ast.CallExpr:
		return lastName(e.Fun)
	}
	return "?"
}
