// Command reducescatter_perf times and validates ReduceScatter,
// with the flags and the table of nccl-tests. See docs/benchmarks.md.
package main

import (
	"os"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/perf"
)

func main() { os.Exit(perf.Main(&harness.ReduceScatter, os.Args[1:], os.Stdout, os.Stderr)) }
