package launch

import (
	"bytes"
	"strings"
	"testing"

	"github.com/goccl/goccl/internal/config"
)

func TestSecretOfAgreesWithEachLauncher(t *testing.T) {
	cfg := &config.Config{Token: "token"}
	for env, id := range map[string]string{
		handEnv:                           "",
		podEnv:                            "",
		runEnv:                            "GOCCL_RUN_ID=x",
		srunEnv:                           "SLURM_STEP_ID=0 SLURM_JOB_ID=77",
		torchEnv:                          "MASTER_PORT=1234 TORCHELASTIC_RUN_ID=none",
		torchEnv + "LOCAL_WORLD_SIZE=4":   "TORCHELASTIC_RESTART_COUNT=0 MASTER_PORT=1234 TORCHELASTIC_RUN_ID=none",
		ompiEnv + "PMIX_SERVER_URI2=here": "PMIX_SERVER_URI2=here PMIX_NAMESPACE=prterun-a-9@1",
	} {
		job, err := detectIn(env)
		if err != nil {
			t.Fatal(err)
		}
		if secret, err := SecretOf(cfg, strings.Fields(id)); err != nil || !bytes.Equal(secret, job.Secret) {
			t.Errorf("%q does not give the secret of %s: %v", id, env, err)
		}
	}
	for _, pair := range []string{"77", "SLURM_JOB_ID=", "RANK=1"} {
		if _, err := SecretOf(cfg, []string{pair}); err == nil || !strings.Contains(err.Error(), "SLURM_JOB_ID, ") {
			t.Errorf("%q gave %v", pair, err)
		}
	}
}
