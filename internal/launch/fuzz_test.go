package launch

import (
	"strings"
	"testing"
)

func FuzzLauncherVariables(f *testing.F) {
	for _, env := range []string{handEnv, torchEnv, runEnv, srunEnv, ompiEnv, hydraEnv, podEnv} {
		f.Add(env)
	}
	f.Fuzz(func(t *testing.T, env string) {
		// It must neither make a key file nor read a file of its choice.
		job, err := detectIn(env + " GOCCL_TOKEN=token NCCL_CONF_FILE= GOCCL_CONF_FILE=")
		if err != nil && strings.ContainsAny(err.Error(), "\r\x1b") {
			t.Fatalf("the error is %q", err)
		}
		if err == nil && (job.Rank < 0 || job.Rank >= job.Size || job.LocalRank < 0 || len(job.Secret) != 32) {
			t.Fatalf("got %v, local rank %d", job, job.LocalRank)
		}
	})
}
