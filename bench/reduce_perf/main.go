// Command reduce_perf times and validates Reduce,
// with the flags and the table of nccl-tests. See docs/benchmarks.md.
package main

import (
	"os"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/perf"
)

func main() { os.Exit(perf.Main(&harness.Reduce, os.Args[1:], os.Stdout, os.Stderr)) }
