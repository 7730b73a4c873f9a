package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/size"
	"github.com/goccl/goccl/comm"
)

const (
	maxRanks = 128
	noPeers  = "none"
)

type options struct {
	gpu, procs, rewrite, alloc   bool
	transport                    string
	ranks                        []int
	peers, collectives           []string
	named                        bool // the user chose the peers, so each must be there
	first, last                  size.Bytes
	factor, rounds, batches, sms int
	effort                       float64
	timeout, stall               time.Duration
	types                        []comm.DataType
	forced, growth               bool
	jsonPath, csvPath            string

	sweep, host, list bool
	seed              uint64
	cells             []string
	budget            time.Duration
	limit             time.Duration // of every library's batches, if positive

	root, install, build, bin string
	prefixes                  map[string]string
	compile                   bool // bin starts empty

	sizes []size.Bytes
}

// parse returns pflag.ErrHelp after writing the help that was asked for.
func parse(args []string, help io.Writer) (*options, error) {
	o := &options{first: 8, last: 256 << 20}
	flags := pflag.NewFlagSet("peers", pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Usage = func() { fmt.Fprintf(help, "Usage: peers [flags]\n\n%s", flags.FlagUsages()) }
	flags.BoolVar(&o.gpu, "gpu", false, "compare with NCCL, all ranks on one GPU; implies -b 1K --ranks 2,4,8 --rounds 2 --batches 3 --stall 8s")
	flags.StringSliceVar(&o.peers, "peers", nil, "none, or some of "+strings.Join(peerNames(false), ", ")+"; with --gpu, of "+strings.Join(peerNames(true), ", "))
	flags.StringSliceVar(&o.collectives, "collective", []string{harness.AllReduce.Name}, "all, or some of "+strings.Join(collectiveNames(), ", "))
	flags.IntSliceVar(&o.ranks, "ranks", []int{2}, "rank counts")
	flags.StringVar(&o.transport, "transport", "", "shm (default) or tcp; with --gpu, p2p (default), shm or tcp")
	flags.BoolVar(&o.procs, "procs", false, "with --gpu: a process for each rank, not a thread")
	flags.BoolVar(&o.alloc, "alloc", false, "with --gpu: also run goccl on comm.AllocDevice memory")
	flags.IntVar(&o.sms, "sms", 0, "with --gpu: hold each rank of every library to this many multiprocessors")
	flags.BoolVar(&o.rewrite, "rewrite", false, "also run with the input rewritten before each call, as in training; the rewriting is timed too")
	types := flags.StringSliceP("datatype", "d", typeNames()[:1], "some of "+strings.Join(typeNames(), ", "))
	flags.BoolVar(&o.forced, "forced", false, "also time each algorithm that goccl can be forced to, against its own choice")
	flags.BoolVar(&o.growth, "growth", false, "check that goccl's time and memory grow no faster than the data; implies -b 256M -e 2.5G --ranks 2 --rounds 3")
	flags.BoolVar(&o.sweep, "sweep", false, "run a sample that covers every pair of factors; --collective, --ranks, --transport, -b and -e narrow it, and --gpu keeps to device memory")
	flags.BoolVar(&o.host, "host", false, "with --sweep: keep to host memory")
	flags.Uint64Var(&o.seed, "seed", 1, "with --sweep: picks the sample")
	flags.StringSliceVar(&o.cells, "cells", nil, "with --sweep: only these cells of the sample, such as h7,d12")
	flags.BoolVar(&o.list, "list", false, "with --sweep: only print the sample")
	flags.DurationVar(&o.budget, "budget", 0, "with --sweep: leave out the rounds that do not fit in this time")
	flags.VarP(&o.first, "minbytes", "b", "first size")
	flags.VarP(&o.last, "maxbytes", "e", "last size")
	flags.IntVarP(&o.factor, "stepfactor", "f", 2, "multiply the size by this at each step")
	flags.IntVar(&o.rounds, "rounds", 5, "how often each library is started")
	flags.IntVar(&o.batches, "batches", 1, "timed batches for each size in each round")
	flags.Float64Var(&o.effort, "effort", 1, "multiply the calls in a batch by this")
	flags.DurationVar(&o.timeout, "timeout", 2*time.Minute, "end a library that has run for this long for each collective")
	flags.DurationVar(&o.stall, "stall", time.Minute, "end a library that has started, and gives no sample for this long")
	flags.StringVarP(&o.jsonPath, "json", "J", "", "also write the results, with every sample, to this file")
	flags.StringVar(&o.csvPath, "csv", "", "also write the medians to this file, which bench/plot draws")
	flags.StringVar(&o.root, "root", os.Getenv("GOCCL_PEERS"), "directory that holds the prefixes "+strings.Join(prefixNames(), ", ")+" ($GOCCL_PEERS)")
	flags.StringToStringVar(&o.prefixes, "prefix", nil, "NAME=DIR: one of those prefixes is elsewhere")
	flags.StringVar(&o.install, "install", "", "like --root, but first make the missing prefixes with micromamba, from conda-forge")
	flags.StringVar(&o.build, "build", "", "only build the drivers, and copy this program, into this directory")
	flags.StringVar(&o.bin, "bin", "", "use the drivers that --build put in this directory")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	if err := cmp.Or(o.imply(flags), o.resolveTypes(*types), o.checkNumbers()); err != nil {
		return nil, err
	}
	return o, cmp.Or(o.resolveSuite(), o.resolveCollectives(), o.resolvePaths())
}

// imply sets the defaults of the chosen suite, and refuses flags that it has no use for.
func (o *options) imply(flags *pflag.FlagSet) error {
	var defaults map[string]string
	unused, why := []string{"host", "seed", "cells", "list", "budget"}, "needs --sweep"
	if o.sweep {
		defaults = map[string]string{"collective": "all", "ranks": "2,3,4,8", "rounds": "3", "batches": "2", "forced": "true"}
		unused, why = []string{"procs", "alloc", "rewrite", "datatype", "stepfactor", "growth", "csv"}, "does not go with --sweep"
		if o.limit = 8 * time.Millisecond; o.gpu {
			defaults["batches"], defaults["stall"] = "3", "15s"
		}
	} else if o.growth {
		defaults = map[string]string{"minbytes": "256M", "maxbytes": "2.5G", "rounds": "3", "peers": noPeers}
		unused, why = append(unused, "peers", "rewrite", "forced", "json", "csv"), "does not go with --growth"
	} else if o.gpu {
		defaults = map[string]string{"minbytes": "1K", "ranks": "2,4,8", "rounds": "2", "batches": "3", "stall": "8s"}
	}
	if i := slices.IndexFunc(unused, flags.Changed); i >= 0 {
		return fmt.Errorf("--%s %s", unused[i], why)
	}
	for name, value := range defaults {
		if flags.Changed(name) {
			continue
		}
		if err := flags.Set(name, value); err != nil {
			return err
		}
	}
	return nil
}

func typeNames() (names []string) {
	for _, t := range stepTypes {
		names = append(names, t.String())
	}
	return names
}

func (o *options) resolveTypes(names []string) error {
	for _, name := range names {
		known := slices.Index(typeNames(), strings.TrimSpace(name))
		if known < 0 || slices.Contains(o.types, stepTypes[known]) {
			return fmt.Errorf("-d names %q: want some of %s, once each", name, strings.Join(typeNames(), ", "))
		}
		o.types = append(o.types, stepTypes[known])
	}
	if len(o.types) == 0 {
		return errors.New("-d is empty")
	}
	return nil
}

func (o *options) checkNumbers() (err error) {
	widest := 1
	for _, t := range o.types {
		widest = max(widest, t.Size())
	}
	switch {
	case o.factor < 2:
		return fmt.Errorf("-f is %d: want at least 2", o.factor)
	case o.first < 1 || int(o.first)%widest != 0:
		return fmt.Errorf("-b is %v: want a positive multiple of %d", o.first, widest)
	case o.last > 4<<30:
		return fmt.Errorf("-e is %v: want at most 4G", o.last)
	case o.growth && (len(o.types) > 1 || o.first == o.last):
		return errors.New("--growth needs one type and a range of sizes")
	case o.sms < 0 || o.sms > 0 && !o.gpu:
		return fmt.Errorf("--sms is %d: want a positive number, and --gpu", o.sms)
	case o.rounds < 1 || o.batches < 1:
		return errors.New("--rounds and --batches must be positive")
	case !(o.effort > 0 && o.effort <= 1000):
		return fmt.Errorf("--effort is %v: want more than 0, and at most 1000", o.effort)
	case o.timeout <= 0 || o.stall <= 0 || o.budget < 0:
		return errors.New("--timeout, --stall and --budget must be positive")
	case len(o.ranks) == 0 || slices.Min(o.ranks) < 2 || slices.Max(o.ranks) > maxRanks:
		return fmt.Errorf("--ranks is %v: want counts from 2 to %d", o.ranks, maxRanks)
	}
	if o.sizes, err = size.Sweep(o.first, o.last, 0, o.factor); o.growth && !slices.Contains(o.sizes, o.last) {
		o.sizes = append(o.sizes, o.last)
	}
	return err
}

// resolvePeers checks the peers that the user chose, or else takes the usual ones.
func (o *options) resolvePeers(usual, known []string) error {
	if o.named = len(o.peers) > 0; !o.named {
		o.peers = usual
	}
	if slices.Equal(o.peers, []string{noPeers}) {
		o.peers = nil
	}
	for i, name := range o.peers {
		o.peers[i] = strings.TrimSpace(name)
		if !slices.Contains(known, o.peers[i]) {
			return fmt.Errorf("--peers names %q: want none, or some of %s", name, strings.Join(known, ", "))
		}
	}
	return nil
}

func (o *options) resolveSuite() error {
	if o.sweep {
		return o.resolveSweep()
	}
	transports, usual := []string{"shm", "tcp"}, peerNames(false)
	if o.gpu {
		transports, usual = []string{"p2p", "shm", "tcp"}, []string{"nccl", "nccl-tuned"}
	}
	o.transport = cmp.Or(o.transport, transports[0])
	usual = slices.DeleteFunc(usual, func(name string) bool {
		return name == "gloo" && o.transport != "tcp" || name == "impi-heap" && o.transport != "shm" || name == "nccl-tuned" && o.transport == "shm"
	})
	if err := o.resolvePeers(usual, peerNames(o.gpu)); err != nil {
		return err
	}
	switch {
	case !slices.Contains(transports, o.transport):
		return fmt.Errorf("--transport is %q: want one of %s", o.transport, strings.Join(transports, ", "))
	case !o.gpu && (o.procs || o.alloc):
		return errors.New("--procs and --alloc need --gpu: the host suite always has both")
	case slices.Contains(o.peers, "nccl-wide") && o.transport != "tcp":
		return errors.New("nccl-wide needs --transport tcp: elsewhere nccl has as many channels")
	case o.gpu && o.transport == "tcp" && !o.procs:
		return errors.New("--gpu --transport tcp needs --procs: NCCL uses the network only between processes")
	}
	o.procs = o.procs || !o.gpu
	return nil
}

// resolveCollectives puts the chosen collectives in the order in which they run.
func (o *options) resolveCollectives() error {
	chosen := map[string]bool{}
	for _, text := range o.collectives {
		name := strings.ToLower(strings.TrimSpace(text))
		if name != "all" && !slices.Contains(collectiveNames(), name) {
			return fmt.Errorf("--collective names %q: want all, or some of %s", text, strings.Join(collectiveNames(), ", "))
		}
		chosen[name] = true
	}
	o.collectives = slices.DeleteFunc(collectiveNames(), func(name string) bool { return !chosen[name] && !chosen["all"] })
	if len(o.collectives) == 0 {
		return errors.New("--collective is empty")
	}
	if o.sweep || o.growth {
		if o.collectives = slices.DeleteFunc(o.collectives, func(name string) bool { return name == groupName }); len(o.collectives) == 0 {
			return errors.New("--collective group has one size: it does not go with --growth, or with --sweep, which groups every collective")
		}
	}
	if o.sweep {
		return nil
	}
	ranks := slices.Max(o.ranks)
	for _, name := range o.collectives {
		for _, d := range o.data() {
			if len(only(d.of(o.steps(ranks)), name)) == 0 {
				return fmt.Errorf("-e is %v: %s needs an element for each of %d ranks", o.last, name, ranks)
			}
		}
	}
	return nil
}

// resolvePaths gives every prefix a path, if there is a root, and makes paths absolute.
func (o *options) resolvePaths() (err error) {
	if o.build != "" && o.bin != "" {
		return errors.New("--build and --bin exclude each other")
	}
	prefixes := map[string]string{}
	if root := cmp.Or(o.install, o.root); root != "" {
		for _, name := range prefixNames() {
			prefixes[name] = filepath.Join(root, name)
		}
	}
	maps.Copy(prefixes, o.prefixes)
	for name, dir := range prefixes {
		if !slices.Contains(prefixNames(), name) {
			return fmt.Errorf("--prefix names %q: want one of %s", name, strings.Join(prefixNames(), ", "))
		}
		if prefixes[name], err = filepath.Abs(dir); err != nil {
			return err
		}
	}
	o.prefixes = prefixes
	if o.bin != "" {
		o.bin, err = filepath.Abs(o.bin)
	}
	return err
}
