package docs_test

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// surroundings is what a page's fragments may take for granted.
const surroundings = `package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
)

var (
	ctx                                               context.Context
	c                                                 *comm.Comm
	g, edge, halo                                     comm.Buffer
	next, previous, color, key, step, steps, examples int
	handle                                            uintptr
	seed                                              uint64
	w, dw, b, db, momentum                            []float32

	train    func(context.Context, *comm.Comm, int) error
	restore  func(context.Context, *comm.Comm) int
	backward func(batch []int, ready func(int))
	update   func() error
)
`

// compiler checks code against the packages as the go command has built them.
type compiler struct {
	files    *token.FileSet
	importer types.Importer
}

func newCompiler(t *testing.T) compiler {
	list := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", "../comm", "../ddp")
	list.Stderr = t.Output()
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	built := map[string]string{}
	for line := range strings.Lines(string(out)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		built[path] = file
	}
	files := token.NewFileSet()
	return compiler{files, importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(built[path]) })}
}

// check takes a whole program, or statements. Those may leave names unused.
func (c compiler) check(code, path string, line int) (faults []error) {
	whole := regexp.MustCompile(`(?m)^package `).MatchString(code)
	if code = fmt.Sprintf("//line %s:%d\n%s", path, line, code); !whole {
		code = surroundings + "func _() error {\n" + code + "return nil\n}"
	}
	file, err := parser.ParseFile(c.files, "", code, 0)
	if err != nil {
		return []error{err}
	}
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if whole || !strings.Contains(err.Error(), "and not used") {
			faults = append(faults, err)
		}
	}}
	_, _ = config.Check("main", c.files, []*ast.File{file}, nil) // Error has had them all
	return faults
}

func TestGoCodeCompiles(t *testing.T) {
	c, blocks := newCompiler(t), 0
	for path, page := range pages(t) {
		for _, at := range fenced.FindAllStringSubmatchIndex(page, -1) {
			if page[at[2]:at[3]] != "go" {
				continue
			}
			blocks++
			for _, fault := range c.check(page[at[4]:at[5]], path, 1+strings.Count(page[:at[4]], "\n")) {
				t.Error(fault)
			}
		}
	}
	if faults := c.check("c.AllReduce(ctx, g, comm.Sum)\n", "wrong", 1); blocks == 0 || len(faults) == 0 {
		t.Errorf("there are %d blocks of code, and %d faults in a wrong call", blocks, len(faults))
	}
}

func TestCounterpartsOfNCCLExist(t *testing.T) {
	comm, err := newCompiler(t).importer.Import("github.com/goccl/goccl/comm")
	if err != nil {
		t.Fatal(err)
	}
	exists := map[string]bool{}
	for _, name := range comm.Scope().Names() {
		exists[name] = true
		for method := range types.NewMethodSet(types.NewPointer(comm.Scope().Lookup(name).Type())).Methods() {
			exists[method.Obj().Name()] = true
		}
	}
	_, table, _ := strings.Cut(read(t, "api.md"), "| NCCL | goccl |")
	names := regexp.MustCompile("`([A-Z][a-z]\\w*)").FindAllStringSubmatch(table, -1)
	for _, name := range names {
		if !exists[name[1]] {
			t.Errorf("package comm has no %s", name[1])
		}
	}
	if len(names) == 0 {
		t.Error("api.md has no table from NCCL's calls")
	}
}
