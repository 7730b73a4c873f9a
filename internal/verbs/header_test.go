package verbs

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"os/exec"
	"runtime"
	"strings"
	"testing"
)

// TestHeader turns abi.go into static assertions, and compiles them against the real header.
func TestHeader(t *testing.T) {
	const include = "#include <stddef.h>\n#include <infiniband/verbs.h>\n"
	if messages, err := compile(include); err != nil {
		t.Skipf("needs gcc and libibverbs-dev: %v\n%s", err, messages)
	}
	facts := abiFacts(t)
	if len(facts) < 150 {
		t.Fatalf("abi.go yields only %d facts", len(facts))
	}
	program := include
	for _, fact := range facts {
		program += fmt.Sprintf("_Static_assert(%s, %q);\n", fact, fact)
	}
	if messages, err := compile(program); err != nil {
		t.Fatalf("%v\n%s", err, messages)
	}
}

func compile(program string) ([]byte, error) {
	compiler := exec.Command("gcc", "-fsyntax-only", "-x", "c", "-")
	compiler.Stdin = strings.NewReader(program)
	return compiler.CombinedOutput()
}

func abiFacts(t *testing.T) (facts []string) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "abi.go", nil, parser.ParseComments)
	if err != nil {
		t.Fatal(err)
	}
	pkg, err := (&types.Config{Importer: importer.ForCompiler(files, "source", nil)}).Check("verbs", files, []*ast.File{file}, nil)
	if err != nil {
		t.Fatal(err)
	}
	comments := map[int]string{}
	for _, group := range file.Comments {
		comments[files.Position(group.Pos()).Line] = strings.TrimSpace(group.Text())
	}
	inC := func(o types.Object) string { return comments[files.Position(o.Pos()).Line] }
	for _, name := range pkg.Scope().Names() {
		switch o := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			facts = append(facts, fmt.Sprintf("%s == %v", inC(o), o.Val()))
		case *types.TypeName:
			if s, ok := o.Type().Underlying().(*types.Struct); ok && inC(o) != "" {
				facts = append(facts, layoutFacts(s, inC(o), inC)...)
			}
		}
	}
	for _, s := range symbols {
		facts = append(facts, fmt.Sprintf("sizeof(&%s)", s.name))
	}
	return append(facts, fmt.Sprintf("sizeof(struct ibv_port_attr) <= %d", sizes.Sizeof(pkg.Scope().Lookup("portAttr").Type())))
}

var sizes = types.SizesFor("gc", runtime.GOARCH)

// layoutFacts leaves out the size of a structure whose name ends in dots.
func layoutFacts(s *types.Struct, name string, inC func(types.Object) string) (facts []string) {
	name, partial := strings.CutSuffix(name, "...")
	if !partial {
		facts = append(facts, fmt.Sprintf("sizeof(struct %s) == %d", name, sizes.Sizeof(s)))
	}
	var fields []*types.Var
	for field := range s.Fields() {
		fields = append(fields, field)
	}
	for i, offset := range sizes.Offsetsof(fields) {
		if f := fields[i]; f.Name() != "_" {
			facts = append(facts, fmt.Sprintf("offsetof(struct %s, %s) == %d", name, inC(f), offset),
				fmt.Sprintf("sizeof(((struct %s *)0)->%s) == %d", name, inC(f), sizes.Sizeof(f.Type())))
		}
	}
	return facts
}
