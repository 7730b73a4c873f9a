package perf

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/size"
	"github.com/goccl/goccl/comm"
)

// unset is the value of -g, -t and --procs when the user did not give them.
const unset = -1

// maxRanks bounds the ranks in one process, and the processes that --procs starts.
const maxRanks = 1024

// maxEach bounds the iterations whose times -I keeps.
const maxEach = 1 << 20

type options struct {
	collective *harness.Collective

	first, last, step    size.Bytes
	factor               int
	iterations, warmups  int
	checks, average      int
	blocking, replays    int
	register, unalign    int
	threads, gpus, procs int
	timeout              int // seconds
	root, aggregated     int
	perIteration, skip   int
	rewrite              bool
	typeName, opName     string
	jsonPath             string

	sizes    []size.Bytes
	variants []variant
}

var (
	allOps   = []comm.Op{comm.Sum, comm.Prod, comm.Max, comm.Min, comm.Avg, harness.MulSum}
	allTypes = []comm.DataType{
		comm.TypeInt8, comm.TypeUint8, comm.TypeInt16, comm.TypeUint16, comm.TypeInt32, comm.TypeUint32,
		comm.TypeInt64, comm.TypeUint64, comm.TypeFloat16, comm.TypeFloat32, comm.TypeFloat64, comm.TypeBFloat16,
		comm.TypeFloat8E4M3, comm.TypeFloat8E5M2,
	}
)

// typeName returns what nccl-tests calls t.
func typeName(t comm.DataType) string {
	switch t {
	case comm.TypeFloat16:
		return "half"
	case comm.TypeFloat32:
		return "float"
	case comm.TypeFloat64:
		return "double"
	case comm.TypeFloat8E4M3:
		return "f8e4m3"
	case comm.TypeFloat8E5M2:
		return "f8e5m2"
	}
	return t.String()
}

// opName returns what nccl-tests calls op.
func opName(op comm.Op) string {
	switch op {
	case noOp:
		return "none"
	case harness.MulSum:
		return "mulsum"
	}
	return op.String()
}

// noOp is the reduction of a collective that has none.
const noOp comm.Op = 0

// A variant is a type with a reduction.
type variant struct {
	typ comm.DataType
	op  comm.Op
}

func (v variant) String() string {
	if v.op == noOp {
		return typeName(v.typ)
	}
	return typeName(v.typ) + " " + opName(v.op)
}

type intFlag struct {
	value             *int
	short, long       string
	preset, low, high int
	usage             string
}

func (o *options) intFlags() []intFlag {
	const many = math.MaxInt32
	return []intFlag{
		{&o.factor, "f", "stepfactor", 1, 1, many, "multiply the size by this at each step; above 1 it wins over -i"},
		{&o.iterations, "n", "iters", 20, 1, many, "timed iterations for each size and placement"},
		{&o.warmups, "w", "warmup_iters", 1, 0, many, "untimed iterations before them; at least one is made"},
		{&o.aggregated, "m", "agg_iters", 1, 1, 1 << 16, "calls in each iteration, started as one group; times are per call"},
		{&o.root, "r", "root", 0, 0, many, "the root, where there is one"},
		{&o.perIteration, "I", "per_iter_timing", 0, 0, 1, "1: also time the iterations one by one, waiting for each"},
		{&o.skip, "K", "per_iter_skip", 0, 0, many, "leave this many first iterations out of the figures of -I"},
		{&o.checks, "c", "check", 1, 0, many, "validated iterations after them"},
		{&o.blocking, "z", "blocking", 0, 0, 3, "after each iteration: 0 nothing, 2 wait for it, 1 or 3 wait and meet the other ranks"},
		{&o.average, "a", "average", 1, 0, 3, "time to report: 0 rank 0's, 1 the mean, 2 the least, 3 the greatest"},
		{&o.register, "R", "local_register", 0, 0, 2, "on a GPU, 1 uses comm.Register and 2 comm.AllocDevice; on the host, either uses comm.Alloc"},
		{&o.unalign, "u", "unalign", 0, 0, 1 << 20, "start the buffers this many elements past an aligned address"},
		{&o.replays, "G", "cudagraph", 0, 0, many, "capture the timed calls in a CUDA graph and replay it this often"},
		{&o.timeout, "T", "timeout", 0, 0, many, "fail if starting, or one row, takes more than this many seconds"},
		{&o.threads, "t", "nthreads", unset, 1, maxRanks, "each process runs t*g ranks, or t with -g 0 (default 1)"},
		{&o.gpus, "g", "ngpus", unset, 0, maxRanks, "GPU ranks for each of -t; 0 is host memory (default 1 if there is a GPU)"},
		{&o.procs, "", "procs", unset, 1, maxRanks, "start this many processes on this machine"},
	}
}

func programName(c *harness.Collective) string { return c.Name + "_perf" }

// parse returns pflag.ErrHelp after writing the help that was asked for.
func parse(c *harness.Collective, args []string, help io.Writer) (*options, error) {
	program := programName(c)
	o := &options{collective: c, first: 32 << 20, last: 32 << 20, step: 1 << 20}
	flags := pflag.NewFlagSet(program, pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Usage = func() { fmt.Fprintf(help, "Usage: %s [flags]\n\n%s", program, flags.FlagUsages()) }
	flags.VarP(&o.first, "minbytes", "b", "first size; K, M and G are powers of 1024")
	flags.VarP(&o.last, "maxbytes", "e", "last size")
	flags.VarP(&o.step, "stepbytes", "i", "add this to the size at each step")
	for _, f := range o.intFlags() {
		flags.IntVarP(f.value, f.long, f.short, max(f.preset, 0), f.usage)
	}
	flags.StringVarP(&o.typeName, "datatype", "d", "float", strings.Join(names(allTypes, typeName), ", ")+" or all")
	flags.StringVarP(&o.opName, "op", "o", "sum", strings.Join(names(allOps, opName), ", ")+" or all")
	flags.StringVarP(&o.jsonPath, "output_file", "J", "", "also write the results to this .json file, under a new name if it exists")
	flags.BoolVar(&o.rewrite, "rewrite", false, "rewrite the input before each call, as training does; that is timed too")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	for _, f := range o.intFlags() {
		if !flags.Changed(f.long) {
			*f.value = f.preset
		} else if *f.value < f.low || *f.value > f.high {
			return nil, fmt.Errorf("%s is %d: want %d to %d", f.name(), *f.value, f.low, f.high)
		}
	}
	return o, o.resolve()
}

func (f intFlag) name() string {
	if f.short == "" {
		return "--" + f.long
	}
	return "-" + f.short + " (--" + f.long + ")"
}

func (o *options) resolve() (err error) {
	if o.sizes, err = size.Sweep(o.first, o.last, o.step, o.factor); err != nil {
		return err
	}
	if err := o.resolveVariants(); err != nil {
		return err
	}
	switch {
	case o.jsonPath != "" && filepath.Ext(o.jsonPath) != ".json":
		return fmt.Errorf("-J is %q: want a name that ends in .json", o.jsonPath)
	case o.replays > 0 && o.blocking != 0:
		return errors.New("-G and -z exclude each other: a graph cannot wait between its calls")
	case o.replays > 0 && o.perIteration > 0:
		return errors.New("-G and -I exclude each other: a graph cannot wait between its calls")
	case o.perIteration > 0 && o.iterations > maxEach:
		return fmt.Errorf("-n is %d: with -I, want at most %d", o.iterations, maxEach)
	case o.skip >= o.iterations:
		return fmt.Errorf("-K is %d: want less than -n, which is %d", o.skip, o.iterations)
	case o.last > math.MaxInt/4/size.Bytes(o.aggregated):
		return fmt.Errorf("-m %d with -e %v needs more memory than can be addressed", o.aggregated, o.last)
	case max(o.threads, 1)*max(o.gpus, 1) > maxRanks:
		return fmt.Errorf("-t %d with -g %d makes over %d ranks in one process", o.threads, o.gpus, maxRanks)
	}
	return nil
}

// resolveVariants leaves out mulsum of integers, which does not exist.
func (o *options) resolveVariants() error {
	types, typeErr := choose("-d", o.typeName, allTypes, typeName)
	ops, opErr := choose("-o", o.opName, allOps, opName)
	if err := cmp.Or(typeErr, opErr); err != nil {
		return err
	}
	if !o.collective.Reduces {
		ops = []comm.Op{noOp}
	}
	for _, t := range types {
		for _, op := range ops {
			if op != harness.MulSum || t.Float() {
				o.variants = append(o.variants, variant{t, op})
			}
		}
	}
	if len(o.variants) == 0 {
		return fmt.Errorf("-o mulsum needs a floating-point type, and -d is %q", o.typeName)
	}
	return nil
}

// choose returns all the values, or the one that text names in nccl-tests' spelling or in comm's.
func choose[T fmt.Stringer](flag, text string, all []T, name func(T) string) ([]T, error) {
	want := strings.ToLower(strings.TrimSpace(text))
	if want == "all" {
		return all, nil
	}
	if i := slices.IndexFunc(all, func(v T) bool { return want == name(v) || want == v.String() }); i >= 0 {
		return all[i : i+1], nil
	}
	return nil, fmt.Errorf("%s is %q: want %s or all", flag, text, strings.Join(names(all, name), ", "))
}

func names[T any](values []T, name func(T) string) []string {
	out := make([]string, len(values))
	for i, v := range values {
		out[i] = name(v)
	}
	return out
}
