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
)

const (
	floatBytes = 4
	maxRanks   = 128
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
	jsonPath                     string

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
	flags.StringSliceVar(&o.peers, "peers", nil, "some of "+strings.Join(peerNames(false), ", ")+"; with --gpu, of "+strings.Join(peerNames(true), ", "))
	flags.StringSliceVar(&o.collectives, "collective", []string{harness.AllReduce.Name}, "all, or some of "+strings.Join(collectiveNames(), ", "))
	flags.IntSliceVar(&o.ranks, "ranks", []int{2}, "rank counts")
	flags.StringVar(&o.transport, "transport", "", "shm (default) or tcp; with --gpu, p2p (default), shm or tcp")
	flags.BoolVar(&o.procs, "procs", false, "with --gpu: a process for each rank, not a thread")
	flags.BoolVar(&o.alloc, "alloc", false, "with --gpu: also run goccl on comm.AllocDevice memory")
	flags.IntVar(&o.sms, "sms", 0, "with --gpu: hold each rank of every library to this many multiprocessors")
	flags.BoolVar(&o.rewrite, "rewrite", false, "rewrite the input before each call, as training does; that is timed too")
	flags.VarP(&o.first, "minbytes", "b", "first size")
	flags.VarP(&o.last, "maxbytes", "e", "last size")
	flags.IntVarP(&o.factor, "stepfactor", "f", 2, "multiply the size by this at each step")
	flags.IntVar(&o.rounds, "rounds", 5, "how often each library is started")
	flags.IntVar(&o.batches, "batches", 1, "timed batches for each size in each round")
	flags.Float64Var(&o.effort, "effort", 1, "multiply the calls in a batch by this")
	flags.DurationVar(&o.timeout, "timeout", 2*time.Minute, "end a library that has run for this long for each collective")
	flags.DurationVar(&o.stall, "stall", time.Minute, "end a library that has started, and gives no sample for this long")
	flags.StringVarP(&o.jsonPath, "json", "J", "", "also write the results, with every sample, to this file")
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
	if o.gpu {
		for name, value := range map[string]string{"minbytes": "1K", "ranks": "2,4,8", "rounds": "2", "batches": "3", "stall": "8s"} {
			if flags.Changed(name) {
				continue
			}
			if err := flags.Set(name, value); err != nil {
				return nil, err
			}
		}
	}
	if err := o.checkNumbers(); err != nil {
		return nil, err
	}
	return o, cmp.Or(o.resolveSuite(), o.resolveCollectives(), o.resolvePaths())
}

func (o *options) checkNumbers() (err error) {
	switch {
	case o.factor < 2:
		return fmt.Errorf("-f is %d: want at least 2", o.factor)
	case o.first < floatBytes || o.first%floatBytes != 0:
		return fmt.Errorf("-b is %v: want a positive multiple of %d", o.first, floatBytes)
	case o.last > 4<<30:
		return fmt.Errorf("-e is %v: want at most 4G", o.last)
	case o.sms < 0 || o.sms > 0 && !o.gpu:
		return fmt.Errorf("--sms is %d: want a positive number, and --gpu", o.sms)
	case o.rounds < 1 || o.batches < 1:
		return errors.New("--rounds and --batches must be positive")
	case !(o.effort > 0 && o.effort <= 1000):
		return fmt.Errorf("--effort is %v: want more than 0, and at most 1000", o.effort)
	case o.timeout <= 0 || o.stall <= 0:
		return errors.New("--timeout and --stall must be positive")
	case len(o.ranks) == 0 || slices.Min(o.ranks) < 2 || slices.Max(o.ranks) > maxRanks:
		return fmt.Errorf("--ranks is %v: want counts from 2 to %d", o.ranks, maxRanks)
	}
	o.sizes, err = size.Sweep(o.first, o.last, 0, o.factor)
	return err
}

func (o *options) resolveSuite() error {
	transports, usual := []string{"shm", "tcp"}, []string{"openmpi", "mpich", "impi"}
	if o.gpu {
		transports, usual = []string{"p2p", "shm", "tcp"}, []string{"nccl"}
	}
	o.transport = cmp.Or(o.transport, transports[0])
	if o.gpu && o.transport == "tcp" {
		usual = append(usual, "nccl-tuned")
	}
	if o.named = len(o.peers) > 0; !o.named {
		o.peers = usual
	}
	for i, name := range o.peers {
		o.peers[i] = strings.TrimSpace(name)
		if !slices.Contains(peerNames(o.gpu), o.peers[i]) {
			return fmt.Errorf("--peers names %q: want some of %s", name, strings.Join(peerNames(o.gpu), ", "))
		}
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
	ranks := slices.Max(o.ranks)
	for _, name := range o.collectives {
		if len(only(o.steps(ranks), name)) == 0 {
			return fmt.Errorf("-e is %v: %s needs a float for each of %d ranks", o.last, name, ranks)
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
