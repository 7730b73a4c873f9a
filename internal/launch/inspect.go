package launch

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/goccl/goccl/internal/config"
)

// SecretOf returns the secret of a job whose launcher has set these NAME=value
// pairs as its id, in any order. It makes no key file.
func SecretOf(cfg *config.Config, id []string) ([]byte, error) {
	// Each launcher's names come in the order in which it joins them.
	known := []string{
		"SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_URI2",
		"TORCHELASTIC_RUN_ID", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", config.RunIDVariable,
	}
	values := map[string]string{}
	for _, name := range known {
		values[name] = ""
	}
	for _, pair := range id {
		name, value, _ := strings.Cut(pair, "=")
		if _, ok := values[name]; !ok || value == "" {
			return nil, fmt.Errorf("%q is not part of a job id: want NAME=value, with one of %s", pair, strings.Join(known, ", "))
		}
		values[name] = value
	}
	token := cfg.Token
	if token == "" {
		var err error
		if token, err = readKey(filepath.Join(os.Getenv("HOME"), ".goccl", "key")); err != nil {
			return nil, fmt.Errorf("GOCCL_TOKEN is not set and the key file cannot be used: %w", err)
		}
	}
	e := environ{getenv: func(name string) string { return values[name] }}
	return jobSecret(token, "", e.id(known...))
}

// Process is what the kernel says of a process.
type Process struct {
	Name    string
	Parent  int
	Stopped bool // by a signal or a debugger
}

// Inspect describes a process.
func Inspect(pid int) (Process, error) {
	stat, err := readProcStat(pid)
	return Process{stat.name, stat.parent, strings.EqualFold(stat.state, "T")}, err
}
