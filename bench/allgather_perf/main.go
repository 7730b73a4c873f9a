// Command allgather_perf times and validates AllGather,
// with the flags and the table of nccl-tests. See docs/benchmarks.md.
package main

import (
	"os"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/perf"
)

func main() { os.Exit(perf.Main(&harness.AllGather, os.Args[1:], os.Stdout, os.Stderr)) }
