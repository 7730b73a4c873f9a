package launch

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/goccl/goccl/internal/config"
)

// What launchers set. In a test's environment the last of equal names wins.
const (
	handEnv   = " RANK=2 WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=1234 "
	torchEnv  = handEnv + " LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 "
	runEnv    = " RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 GOCCL_RUN_ID=x "
	sbatchEnv = " SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16 "
	srunEnv   = sbatchEnv + " SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8" +
		" SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07,09] "
	ompiEnv = " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=3" +
		" OMPI_COMM_WORLD_LOCAL_SIZE=6 PMIX_NAMESPACE=prterun-a-9@1 "
	hydraEnv = " PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=3 "
	podEnv   = " JOB_COMPLETION_INDEX=2 WORLD_SIZE=3 MASTER_ADDR=train-0.train "
)

func detectIn(env string) (Job, error) {
	vars := map[string]string{"GOCCL_TOKEN": "token"}
	for entry := range strings.FieldsSeq(env) {
		name, value, _ := strings.Cut(entry, "=")
		vars[name] = value
	}
	cfg, err := config.Parse(func(name string) (string, bool) { return vars[name], true })
	if err != nil {
		return Job{}, err
	}
	return detect(cfg, func(name string) string { return vars[name] })
}

func mustDetect(t *testing.T, env string) Job {
	t.Helper()
	job, err := detectIn(env)
	if err != nil || len(job.Secret) != 32 {
		t.Fatalf("%s: secret of %d bytes, %v", env, len(job.Secret), err)
	}
	return job
}

func TestDetect(t *testing.T) {
	const port = " MASTER_PORT=99 "
	for _, tc := range []struct{ env, want string }{
		{"", "none 0/1 0 @"},
		{"MASTER_ADDR=a NCCL_COMM_ID=a:1 LOCAL_RANK=-1", "none 0/1 0 @"},
		{sbatchEnv, "none 0/1 0 @"},
		{srunEnv + "SLURM_STEP_ID=4294967290", "none 0/1 0 @"},
		{"RANK=0 WORLD_SIZE=1", "RANK/WORLD_SIZE 0/1 0 @"},
		{handEnv, "RANK/WORLD_SIZE 2/4 0 @node1:1234"},
		{handEnv + "GOCCL_PORT_RANGE=5000-5001", "RANK/WORLD_SIZE 2/4 0 @node1:1234"},
		{torchEnv + "GOCCL_PORT_RANGE=5000-5001", "torchrun 2/4 0 @node1:5001"},
		{srunEnv + "GOCCL_PORT_RANGE=5000-5001", "Slurm 5/8 1 @gpu07:5001"},
		{handEnv + `LOCAL_RANK="1"`, "RANK/WORLD_SIZE 2/4 1 @node1:1234"},
		{handEnv + "MASTER_ADDR=::1", "RANK/WORLD_SIZE 2/4 2 @[::1]:1234"},
		{handEnv + "NCCL_COMM_ID=localhost:5", "RANK/WORLD_SIZE 2/4 2 @localhost:5"},
		{torchEnv, "torchrun 2/4 0 @node1:1235"},
		{torchEnv + "MASTER_PORT=65535", "torchrun 2/4 0 @node1:65534"},
		{torchEnv + "LOCAL_WORLD_SIZE=4", "torchrun 2/4 0 @"},
		{runEnv + "NCCL_COMM_ID=a:1", "goccl run 1/2 1 @"},
		{srunEnv + port, "Slurm 5/8 1 @gpu07:99"},
		{srunEnv + port + "SLURM_STEP_NODELIST=r[1-2]n[03-05,09],login", "Slurm 5/8 1 @r1n03:99"},
		{srunEnv + port + "SLURM_STEP_NODELIST=a-1,b[1-2]", "Slurm 5/8 1 @a-1:99"},
		{srunEnv + port + "MASTER_ADDR=gpu07-ib WORLD_SIZE=8", "Slurm 5/8 1 @gpu07-ib:99"},
		{srunEnv + port + "PMI_RANK=5 PMI_SIZE=8", "Slurm 5/8 1 @gpu07:99"},
		{srunEnv + port + "RANK=5 WORLD_SIZE=8", "Slurm 5/8 1 @gpu07:99"},
		{srunEnv + port + "SLURM_STEP_NUM_NODES=1", "Slurm 5/8 1 @"},
		{ompiEnv, "Open MPI 3/6 3 @"},
		{ompiEnv + "NCCL_COMM_ID=a:1", "Open MPI 3/6 3 @a:1"},
		{ompiEnv + port + "OMPI_COMM_WORLD_LOCAL_SIZE=4 MASTER_ADDR=a", "Open MPI 3/6 3 @a:99"},
		{hydraEnv + "MASTER_ADDR=a", "mpiexec 3/6 0 @a:29500"},
		{"PMI_RANK=1 PMI_SIZE=2 MASTER_ADDR=a", "PMI 1/2 0 @a:29500"},
		{podEnv, "Kubernetes 2/3 0 @train-0.train:29500"},

		// Nested launchers.
		{srunEnv + torchEnv, "torchrun 2/4 0 @node1:1235"},
		{srunEnv + runEnv, "goccl run 1/2 1 @"},
		{srunEnv + ompiEnv, "Open MPI 3/6 3 @"},
		{podEnv + torchEnv, "torchrun 2/4 0 @node1:1235"},
		{runEnv + torchEnv, "torchrun 2/4 0 @node1:1235"},
		{runEnv + ompiEnv, "Open MPI 3/6 3 @"},
		{ompiEnv + "RANK=0 WORLD_SIZE=1", "Open MPI 3/6 3 @"},
		{ompiEnv + "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", "RANK/WORLD_SIZE 0/1 0 @"},
	} {
		j := mustDetect(t, tc.env)
		if got := fmt.Sprintf("%s %d/%d %d @%s", j.Launcher, j.Rank, j.Size, j.LocalRank, j.Address); got != tc.want {
			t.Errorf("%s:\n got %s\nwant %s", tc.env, got, tc.want)
		}
	}
}

func TestDetectNamesTheCause(t *testing.T) {
	for env, want := range map[string]string{
		"RANK=1":                            "RANK is set but WORLD_SIZE is not",
		"WORLD_SIZE=2":                      "WORLD_SIZE is set but RANK is not",
		"LOCAL_RANK=1":                      "LOCAL_RANK is set but",
		"RANK=1 WORLD_SIZE=2":               "set MASTER_ADDR and MASTER_PORT",
		"JOB_COMPLETION_INDEX=1":            "JOB_COMPLETION_INDEX is set but WORLD_SIZE",
		"MPI_LOCALRANKID=0":                 "PMI_RANK and PMI_SIZE are not set",
		handEnv + "MASTER_PORT=":            "MASTER_ADDR is set but MASTER_PORT",
		handEnv + "MASTER_PORT=65536":       `MASTER_PORT="65536"`,
		handEnv + "MASTER_ADDR=a:80":        `MASTER_ADDR="a:80"`,
		handEnv + "RANK=4":                  "RANK=4 must be below WORLD_SIZE=4",
		handEnv + "RANK=-1":                 `RANK="-1"`,
		handEnv + "WORLD_SIZE=0":            `WORLD_SIZE="0"`,
		handEnv + "LOCAL_RANK=one":          `LOCAL_RANK="one"`,
		handEnv + "GOCCL_TOKEN=":            "GOCCL_TOKEN is not set",
		srunEnv + "WORLD_SIZE=2":            "WORLD_SIZE=2 but Slurm started 8",
		srunEnv + "SLURM_STEP_ID=x":         `SLURM_STEP_ID="x"`,
		srunEnv + "SLURM_JOB_ID=":           "SLURM_JOB_ID",
		srunEnv + "SLURM_STEP_NODELIST=a[1": "SLURM_STEP_NODELIST",
		ompiEnv + "PMIX_NAMESPACE=":         "NCCL_COMM_ID",
		hydraEnv:                            "NCCL_COMM_ID",
	} {
		if _, err := detectIn(env); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error %v, want %q", env, err, want)
		}
	}
}

func TestRanksShareASecretThatOtherJobsLack(t *testing.T) {
	for _, tc := range []struct{ env, otherRank, otherJob string }{
		{handEnv, "RANK=0", "GOCCL_TOKEN=other"},
		{runEnv, "RANK=0", "GOCCL_RUN_ID=y"},
		{torchEnv, "RANK=0 TORCHELASTIC_RESTART_COUNT=1", "TORCHELASTIC_RUN_ID=b"},
		{torchEnv + "LOCAL_WORLD_SIZE=4 ", "RANK=0", "MASTER_PORT=2"},
		{torchEnv + "LOCAL_WORLD_SIZE=4 ", "RANK=0", "TORCHELASTIC_RESTART_COUNT=1"},
		{srunEnv, "SLURM_PROCID=0", "SLURM_JOB_ID=78"},
		{srunEnv, "SLURM_PROCID=0", "SLURM_STEP_ID=1"},
		{ompiEnv, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=prterun-a-10@1"},
		{ompiEnv, "OMPI_COMM_WORLD_RANK=0", "PMIX_SERVER_URI2=elsewhere"},
	} {
		job, peer := mustDetect(t, tc.env), mustDetect(t, tc.env+tc.otherRank)
		if !bytes.Equal(job.Secret, peer.Secret) || job.Address != peer.Address {
			t.Errorf("%s: cannot meet the rank with %s", tc.env, tc.otherRank)
		}
		if bytes.Equal(job.Secret, mustDetect(t, tc.env+tc.otherJob).Secret) {
			t.Errorf("%s: shares its secret with %s", tc.env, tc.otherJob)
		}
	}
}

func TestKeyFile(t *testing.T) {
	home := t.TempDir()
	env := "GOCCL_TOKEN= HOME=" + home
	if bytes.Equal(mustDetect(t, env).Secret, mustDetect(t, env).Secret) {
		t.Error("two jobs of one share a secret")
	}
	if made, _ := os.ReadDir(home); len(made) != 0 {
		t.Errorf("a job of one made %v", made)
	}

	jobs := make([]Job, 16)
	var ranks sync.WaitGroup
	for i := range jobs {
		ranks.Go(func() { jobs[i], _ = detectIn(env + handEnv) })
	}
	ranks.Wait()
	want := mustDetect(t, env+handEnv).Secret
	for i, job := range jobs {
		if !bytes.Equal(job.Secret, want) {
			t.Errorf("racing rank %d got another secret", i)
		}
	}
	if made, _ := os.ReadDir(filepath.Join(home, ".goccl")); len(made) != 1 {
		t.Errorf("made %v, want only the key", made)
	}

	key := filepath.Join(home, ".goccl", "key")
	for _, damage := range []struct {
		do   func() error
		want string
	}{
		{func() error { return os.Truncate(key, 0) }, "is empty"},
		{func() error { return os.Chmod(key, 0o644) }, "chmod 600"},
	} {
		check(t, damage.do())
		if _, err := detectIn(env + handEnv); err == nil || !strings.Contains(err.Error(), damage.want) {
			t.Errorf("error %v, want %q", err, damage.want)
		}
	}
}
