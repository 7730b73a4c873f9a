//go:build slow

package launch

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
)

func TestRealMPILaunchers(t *testing.T) {
	launchers := filepath.SplitList(os.Getenv("GOCCL_TEST_MPIEXEC"))
	if len(launchers) == 0 {
		t.Skip("GOCCL_TEST_MPIEXEC lists no mpiexec")
	}
	self := os.Args[0]
	for _, mpiexec := range launchers {
		t.Run(mpiexec, func(t *testing.T) {
			t.Setenv("HOME", t.TempDir())
			t.Setenv("PATH", filepath.Dir(mpiexec)+":"+os.Getenv("PATH"))
			t.Setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
			t.Setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
			t.Setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
			var secrets []string
			for _, job := range []struct {
				ranks int
				argv  []string
			}{
				{3, []string{mpiexec, "-n", "3", self, "rank"}},
				{3, []string{mpiexec, "-n", "3", "sh", "-c", `"$0" rank; exit`, self}},
				{3, []string{mpiexec, "-n", "1", self, "rank", ":", "-n", "2", self, "rank"}},
				{2, []string{mpiexec, "-n", "1", self, "launcher", "'" + self + "' rank"}},
				{3, []string{self, "launcher", "[ $RANK = 1 ] || '" + mpiexec + "' -n 3 '" + self + "' rank"}},
			} {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				out, err := exec.CommandContext(ctx, job.argv[0], job.argv[1:]...).CombinedOutput()
				cancel()
				if err != nil {
					t.Fatalf("%q: %v\n%s", job.argv, err, out)
				}
				secret := oneHostSecret(t, string(out), job.ranks)
				if slices.Contains(secrets, secret) {
					t.Errorf("%q shares its secret with an earlier job", job.argv)
				}
				secrets = append(secrets, secret)
			}
		})
	}
}
