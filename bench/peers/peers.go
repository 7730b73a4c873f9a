package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A peer is another library in one configuration.
type peer struct {
	name string
	gpu  bool
	// prefix names the installation that it runs from, and its driver.
	prefix string
	// command returns how to start the driver, up to the arguments that all drivers share.
	command func(s setting) command
}

var allPeers = []peer{
	{"openmpi", false, "openmpi", func(s setting) command { return openMPI(s) }},
	{"openmpi-ucc", false, "openmpi", func(s setting) command {
		return openMPI(s, "OMPI_MCA_coll_ucc_enable=1", "OMPI_MCA_coll_ucc_priority=100", s.ucxTransports(), "UCX_NET_DEVICES=lo")
	}},
	{"mpich", false, "mpich", mpich},
	{"impi", false, "impi", intelMPI},
	{"impi-heap", false, "impi", intelHeap},
	{"gloo", false, "gloo", gloo},
	{"nccl", true, "nccl", func(s setting) command { return nccl(s, false, s.transport != "tcp") }},
	{"nccl-tuned", true, "nccl", func(s setting) command { return nccl(s, true, s.transport != "tcp") }},
	{"nccl-wide", true, "nccl", func(s setting) command { return nccl(s, true, true) }},
}

func peerNames(gpu bool) []string {
	var names []string
	for _, p := range allPeers {
		if p.gpu == gpu {
			names = append(names, p.name)
		}
	}
	return names
}

// A setting is what a peer's command depends on.
type setting struct {
	*options
	prefix, driver string
	size           int // ranks
}

// A command starts all the ranks of one library.
type command struct {
	copies int // of the process, if more than one
	argv   []string
	env    []string
	// allocates says that the buffers come from the library's own allocator.
	allocates bool
	limit     time.Duration // of a batch, for a library that would take very long over as many calls as the others
}

// unlessSet gives way to the user's own values, so that a peer can be tuned further.
func unlessSet(env ...string) []string {
	for i, entry := range env {
		name, _, _ := strings.Cut(entry, "=")
		if value, set := os.LookupEnv(name); set {
			env[i] = name + "=" + value
		}
	}
	return env
}

// crowded reports whether ranks outnumber cores. Then a waiting rank must yield, and none is bound.
func (s setting) crowded() bool { return s.size > runtime.NumCPU() }

func (s setting) ucxTransports() string {
	if s.transport == "tcp" {
		return "UCX_TLS=self,tcp"
	}
	return "UCX_TLS=self,sm"
}

func (s setting) mpiexec(launcher string, flags, env []string) command {
	ranks := strconv.Itoa(s.size)
	argv := slices.Concat([]string{filepath.Join(s.prefix, "bin", launcher)}, flags, []string{"-n", ranks, s.driver, "-n", ranks})
	return command{argv: argv, env: unlessSet(env...)}
}

func openMPI(s setting, env ...string) command {
	// Its slots are cores, and the CPUs that crowded counts may be hardware threads.
	flags := []string{"--allow-run-as-root", "--oversubscribe", "--bind-to", "core:overload-allowed"}
	if s.crowded() {
		flags[len(flags)-1] = "none"
		env = append(env, "OMPI_MCA_mpi_yield_when_idle=1")
	}
	if s.transport == "tcp" {
		env = append(env, "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo")
	} else {
		env = append(env, "OMPI_MCA_btl=self,sm")
	}
	return s.mpiexec("mpiexec", flags, append(env, "OMPI_MCA_pml=ob1"))
}

// hydraFlags keep MPICH's launcher, and Intel's, on this machine's loopback.
var hydraFlags = []string{"-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"}

func mpich(s setting) command {
	flags, env := hydraFlags, []string{s.ucxTransports()}
	if s.transport == "tcp" { // its libfabric module is quicker on TCP than its UCX one
		env = []string{"MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"}
	}
	if s.crowded() {
		env = append(env, "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=16")
	} else {
		flags = slices.Concat(flags, []string{"-bind-to", "core"})
	}
	return s.mpiexec("mpiexec.hydra", flags, env)
}

// intelMPI binds its ranks by default.
func intelMPI(s setting) command {
	env := []string{"I_MPI_FABRICS=shm"}
	if s.transport == "tcp" { // without pt2pt, collectives use shared memory whatever the fabric
		env = []string{"I_MPI_FABRICS=ofi", "I_MPI_COLL_INTRANODE=pt2pt", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"}
	}
	if s.crowded() {
		env = append(env, "I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1")
	}
	c := s.mpiexec("mpiexec.hydra", hydraFlags, env)
	lib := filepath.Join(s.prefix, "lib")
	c.env = append(c.env, "I_MPI_ROOT="+s.prefix, "FI_PROVIDER_PATH="+lib, "LD_LIBRARY_PATH="+lib)
	return c
}

// intelHeap has buffers from MPI_Alloc_mem, which its ranks can map as goccl's can those from Alloc.
func intelHeap(s setting) command {
	c := intelMPI(s)
	c.argv, c.env, c.allocates = append(c.argv, "-R"), append(c.env, unlessSet("I_MPI_SHM_HEAP=1")...), true
	return c
}

// gloo always uses TCP. Further threads for PyTorch's copies would only compete with the other ranks.
func gloo(s setting) command {
	return command{
		argv:  []string{filepath.Join(s.prefix, "bin", "python"), "-I", s.driver, "-n", strconv.Itoa(s.size)},
		env:   unlessSet("GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"),
		limit: 50 * time.Millisecond,
	}
}

// nccl is tuned with symmetric windows or, over tcp, with more sockets. If wide, it has all the channels that fit.
func nccl(s setting, tuned, wide bool) command {
	// Kernels that wait for each other must all be resident, or NCCL hangs.
	blocks := min(max(128/s.size, 1), 64, cmp.Or(s.sms, 64))
	argv := []string{s.driver, "-n", strconv.Itoa(s.size)}
	env := []string{"NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", fmt.Sprint("NCCL_MAX_CTAS=", blocks)}
	if wide {
		env = append(env, fmt.Sprint("NCCL_MIN_CTAS=", blocks))
	}
	if tuned && s.transport == "tcp" {
		env = append(env, "NCCL_SOCKET_NTHREADS=2", "NCCL_NSOCKS_PERTHREAD=2")
	} else if tuned {
		argv, env = append(argv, "-R"), append(env, fmt.Sprint("NCCL_SYM_CTAS=", blocks))
	}
	if s.procs {
		argv = append(argv, "-p")
	} else {
		env = append(env, "CUDA_DEVICE_MAX_CONNECTIONS=32")
	}
	switch s.transport {
	case "shm":
		env = append(env, "NCCL_P2P_DISABLE=1")
	case "tcp":
		argv = append(argv, "-H")
	}
	return command{argv: argv, env: unlessSet(env...), allocates: slices.Contains(argv, "-R")}
}

// goccl starts this program as the driver.
func goccl(s setting, mappable bool) command {
	c := command{copies: s.size, argv: []string{s.driver, driverCommand}, env: []string{"GOCCL_TRANSPORT=" + s.transport}}
	if s.gpu {
		c.argv = append(c.argv, "-g")
	}
	if !s.procs {
		c.copies, c.argv = 1, append(c.argv, "-n", strconv.Itoa(s.size))
	}
	if s.sms > 0 {
		c.env = append(c.env, fmt.Sprint("GOCCL_MAX_CTAS=", s.sms))
	}
	if kind := s.floorKind(); s.growth {
		c.argv = append(c.argv, "--peaks")
	} else if kind != "" && (s.gpu || !s.sweep) {
		c.argv = append(c.argv, "--floor", kind)
	}
	if s.forced {
		c.argv = append(c.argv, "--forced")
	}
	if mappable {
		c.argv = append(c.argv, "-R")
	}
	return c
}
