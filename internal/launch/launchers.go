package launch

import (
	"regexp"
	"strconv"

	"github.com/goccl/goccl/internal/config"
)

const gocclRun = "goccl run"

// innermost picks the launcher that started this very process. Launchers pass
// on the variables of those around them, so they are tried in the order in
// which they nest: torchrun or goccl run inside mpirun inside Slurm inside a pod.
func innermost(e *environ) placement {
	mpi := e.has("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALRANKID")
	switch {
	case e.has("TORCHELASTIC_RUN_ID"):
		return torchrun(e)
	case e.has(config.RunIDVariable) && !mpi: // Run drops the variables of an mpirun around it
		p := e.place(gocclRun, "RANK", "WORLD_SIZE", "LOCAL_RANK")
		p.oneHost, p.id = true, e.id(config.RunIDVariable)
		return p
	}
	outer, found := clusterLauncher(e)
	switch {
	case mpi && e.has(config.RunIDVariable):
		return outer
	case e.has("RANK"):
		return byHand(e, outer, mpi)
	case found:
		if size := e.count("WORLD_SIZE"); size != 0 && size != outer.size {
			e.failf("WORLD_SIZE=%d but %s started %d ranks: unset it, or set RANK too", size, outer.launcher, outer.size)
		}
		return outer
	case e.has("JOB_COMPLETION_INDEX"):
		p := e.place("Kubernetes", "JOB_COMPLETION_INDEX", "WORLD_SIZE", "LOCAL_RANK")
		p.port = defaultPort
		return p
	case e.has("WORLD_SIZE") && e.count("WORLD_SIZE") != 1:
		e.failf("WORLD_SIZE is set but RANK is not")
	case e.optional("LOCAL_RANK", -1, maxLocalRanks, 0) > 0:
		e.failf("LOCAL_RANK is set but RANK and WORLD_SIZE are not")
	}
	return placement{launcher: "none", size: 1}
}

// byHand reads RANK and WORLD_SIZE as a script or a cluster operator sets them.
func byHand(e *environ, outer placement, mpi bool) placement {
	p := e.place("RANK/WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK")
	switch {
	case outer.size == p.size: // a wrapper copied the launcher's numbers
		outer.rank = p.rank
		if p.localRank >= 0 {
			outer.localRank = p.localRank
		}
		return outer
	case mpi && outer.size > p.size && p.localRank < 0: // they number the pods that mpirun runs in
		return outer
	}
	return p
}

func clusterLauncher(e *environ) (p placement, found bool) {
	switch {
	case e.has("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
		return openMPI(e), true
	case e.has("MPI_LOCALRANKID"):
		return hydra(e), true
	case inSlurmStep(e): // before PMI, whose variables srun --mpi=pmi2 sets too
		return slurm(e), true
	case e.has("PMI_RANK", "PMI_SIZE"):
		p = e.place("PMI", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK")
		p.port = defaultPort
		return p, true
	}
	return placement{}, false
}

func torchrun(e *environ) placement {
	p := e.place("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
	p.oneHost = e.count("LOCAL_WORLD_SIZE") == p.size
	p.portTaken = true
	// The run id defaults to "none"; the port is what no two jobs on a host share.
	p.id = e.id("TORCHELASTIC_RUN_ID", "MASTER_PORT")
	if p.oneHost { // agents on different hosts may count restarts differently
		p.id += e.id("TORCHELASTIC_RESTART_COUNT")
	}
	return p
}

func openMPI(e *environ) placement {
	p := e.place("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
	p.id = e.id("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
	p.port = portFor(p.id)
	if p.id != "" && e.count("OMPI_COMM_WORLD_LOCAL_SIZE") == p.size {
		// The namespace comes from a process id, which containers may share.
		// The local server's address holds a port that it is listening on.
		p.oneHost, p.id = true, p.id+e.id("PMIX_SERVER_URI2")
	}
	return p
}

// hydra is the mpiexec of MPICH and Intel MPI. It exports no job id, but starts
// a host's ranks from one proxy process.
func hydra(e *environ) placement {
	p := e.place("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
	p.port = defaultPort
	if e.count("MPI_LOCALNRANKS") == p.size {
		p.id, p.oneHost = ancestorID("hydra_pmi_proxy")
	}
	return p
}

// inSlurmStep reports whether srun started this process. A batch script has
// SLURM_PROCID and SLURM_NTASKS too, but runs once. It has no step id, or like
// salloc's shell one of the reserved ids at the top of the range.
func inSlurmStep(e *environ) bool {
	const maxNormalStep = 0xfffffff0
	if !e.has("SLURM_STEP_ID") {
		return false
	}
	step, err := strconv.ParseInt(e.text("SLURM_STEP_ID"), 10, 64)
	if err != nil {
		e.failf("SLURM_STEP_ID=%q: want a whole number", e.text("SLURM_STEP_ID"))
	}
	return step >= 0 && step <= maxNormalStep
}

func slurm(e *environ) placement {
	size := "SLURM_STEP_NUM_TASKS"
	if !e.has(size) && e.has("SLURM_NTASKS") {
		size = "SLURM_NTASKS"
	}
	p := e.place("Slurm", "SLURM_PROCID", size, "SLURM_LOCALID")
	if !e.has("SLURM_JOB_ID") {
		e.failf("SLURM_STEP_ID is set but SLURM_JOB_ID is not")
	}
	p.id = e.id("SLURM_JOB_ID", "SLURM_STEP_ID")
	p.oneHost = e.count("SLURM_STEP_NUM_NODES") == 1
	p.port = portFor(p.id)
	if list := e.text("SLURM_STEP_NODELIST"); list != "" {
		if p.host = firstHost(list); !config.IsHost(p.host) {
			e.failf("SLURM_STEP_NODELIST=%q: want a host list such as node[01-04,07]", list)
		}
	}
	return p
}

var (
	hostRange      = regexp.MustCompile(`\[(\d+)[\d,-]*\]`)
	afterFirstHost = regexp.MustCompile(`,.*`)
)

// firstHost turns Slurm's "rack[1-2]n[03-05,09],login" into "rack1n03".
func firstHost(list string) string {
	return afterFirstHost.ReplaceAllString(hostRange.ReplaceAllString(list, "$1"), "")
}
