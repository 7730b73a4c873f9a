package main

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

//go:embed drivers/*.[ch] drivers/*.py
var sources embed.FS

// An installation is the content of one conda prefix.
type installation struct {
	packages []string // on conda-forge
	proof    string   // a file that shows it is there
	needs    string   // another prefix, whose headers the driver is built with
}

var installations = map[string]installation{
	"openmpi": {[]string{"openmpi", "ucc"}, "bin/mpiexec", ""},
	"mpich":   {[]string{"mpich"}, "bin/mpiexec.hydra", ""},
	"impi":    {[]string{"impi_rt"}, "bin/mpiexec.hydra", "mpich"}, // it has MPICH's ABI and no header
	"gloo":    {[]string{"pytorch-cpu>=2.14", "numpy"}, "lib/libtorch_cpu.so", ""},
	"nccl":    {[]string{"nccl>=2.30.3", "cuda-version=12.9"}, "include/nccl.h", "cuda"},
	"cuda":    {[]string{"cuda-nvcc=12.9"}, "bin/nvcc", ""},
}

func prefixNames() []string { return slices.Sorted(maps.Keys(installations)) }

// installed returns an error that says how to get a prefix that is absent.
func (o *options) installed(name string) error {
	dir, known := o.prefixes[name]
	if !known {
		return fmt.Errorf("no prefix for %s: use --install, --root or --prefix", name)
	}
	if _, err := os.Stat(filepath.Join(dir, installations[name].proof)); err != nil {
		return fmt.Errorf("%s is not installed: %w", name, err)
	}
	return nil
}

func (o *options) chosen() []peer {
	return slices.DeleteFunc(slices.Clone(allPeers), func(p peer) bool { return !slices.Contains(o.peers, p.name) })
}

func (o *options) installPeers(ctx context.Context, log io.Writer) error {
	for _, p := range o.chosen() {
		for _, name := range []string{p.prefix, installations[p.prefix].needs} {
			if name == "" || o.installed(name) == nil {
				continue
			}
			// micromamba would replace whatever is there.
			if entries, _ := os.ReadDir(o.prefixes[name]); len(entries) > 0 {
				return fmt.Errorf("cannot install %s: %s holds something else", name, o.prefixes[name])
			}
			args := []string{"create", "--yes", "--prefix", o.prefixes[name], "--override-channels", "--channel", "conda-forge"}
			cmd := exec.CommandContext(ctx, "micromamba", append(args, installations[name].packages...)...)
			cmd.Stdout, cmd.Stderr = log, log
			if err := cmd.Run(); err != nil {
				return fmt.Errorf("installing %s with micromamba: %w", name, err)
			}
		}
	}
	return nil
}

func (o *options) driver(p peer) string { return filepath.Join(o.bin, p.prefix+"-driver") }

// available returns why p cannot run, if it cannot.
func (o *options) available(p peer) error {
	if o.compile || !p.gpu { // a built NCCL driver needs only its library
		if err := o.installed(p.prefix); err != nil {
			return err
		}
	}
	if !o.compile {
		_, err := os.Stat(o.driver(p))
		return err
	}
	if needs := installations[p.prefix].needs; needs != "" {
		return o.installed(needs)
	}
	return nil
}

// findPeers returns the chosen peers that can run, with their drivers in o.bin.
func (o *options) findPeers(ctx context.Context, log io.Writer) ([]peer, error) {
	var found []peer
	for _, p := range o.chosen() {
		if err := o.available(p); err != nil {
			if o.named {
				return nil, fmt.Errorf("%s: %w", p.name, err)
			}
			fmt.Fprintf(log, "leaving out %s: %v\n", p.name, err)
			continue
		}
		if o.compile && !slices.ContainsFunc(found, func(q peer) bool { return q.prefix == p.prefix }) {
			if err := o.compileDriver(ctx, p); err != nil {
				return nil, err
			}
		}
		found = append(found, p)
	}
	if len(found) == 0 && len(o.peers) > 0 {
		return nil, errors.New("found no peer: --install DIR fetches them")
	}
	return found, nil
}

func (o *options) compileDriver(ctx context.Context, p peer) (err error) {
	if script, err := sources.ReadFile("drivers/" + p.prefix + ".py"); err == nil {
		return os.WriteFile(o.driver(p), script, 0o666)
	}
	dir, err := os.MkdirTemp("", "goccl-drivers-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := os.CopyFS(dir, sources); err != nil {
		return err
	}
	prefix, other := o.prefixes[p.prefix], o.prefixes[installations[p.prefix].needs]
	lib := filepath.Join(prefix, "lib")
	// With new tags, LD_LIBRARY_PATH wins over the path recorded here.
	args := []string{
		"-O2", "-o", o.driver(p), "sweep.c", "-I", filepath.Join(prefix, "include"), "-L", lib,
		"-Xlinker", "-rpath", "-Xlinker", lib, "-Wl,--enable-new-dtags,--allow-shlib-undefined",
	}
	if other != "" {
		targets, _ := filepath.Glob(filepath.Join(other, "targets", "*")) // where a CUDA toolkit keeps its files
		for _, dir := range append(targets, other) {
			args = append(args, "-I", filepath.Join(dir, "include"), "-L", filepath.Join(dir, "lib"))
		}
	}
	if p.gpu {
		args = append(args, "nccl.c", "-lnccl", "-lcudart_static", "-ldl", "-lrt", "-pthread")
	} else {
		args = append(args, "mpi.c", "-lmpi", "-ldl")
	}
	cmd := exec.CommandContext(ctx, cmp.Or(os.Getenv("CC"), "gcc"), args...)
	cmd.Dir = filepath.Join(dir, "drivers")
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("building the driver for %s: %w\n%s", p.name, err, output)
	}
	return nil
}

// buildAll fills a directory with all that a machine without Go or the peers' headers needs.
func (o *options) buildAll(ctx context.Context, stdout io.Writer) (err error) {
	if o.bin, err = filepath.Abs(o.build); err != nil {
		return err
	}
	if err := os.MkdirAll(o.bin, 0o777); err != nil {
		return err
	}
	o.compile = true
	if _, err := o.findPeers(ctx, stdout); err != nil {
		return err
	}
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	// Renaming replaces even a program that is running.
	path := filepath.Join(o.bin, "peers")
	if err := os.WriteFile(path+".new", self, 0o777); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
