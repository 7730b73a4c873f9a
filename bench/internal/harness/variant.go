package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/config"
)

// Use makes the rank's calls go to the communicator of the job's i-th variant,
// counting from 1, or with 0 to the usual one. The buffers stay the same.
func (r *Rank) Use(i int) {
	r.Comm = r.comms[i]
	if r.gpu != nil {
		r.gpu.queue = r.Stream(uintptr(r.gpu.stream))
	}
}

// join gives the ranks their communicators. After an error they have some.
func (j Job) join(ctx context.Context, ranks []*Rank) error {
	var options []comm.Option
	if len(j.Devices) > 0 {
		options = append(options, comm.WithDevices(j.Devices...))
	}
	add := func() error {
		comms, err := comm.InitLocal(ctx, j.Ranks, options...)
		for i, c := range comms {
			ranks[i].comms = append(ranks[i].comms, c)
			ranks[i].Use(0)
		}
		return err
	}
	if err := add(); err != nil {
		return err
	}
	for i, variant := range j.Variants {
		name, value, _ := strings.Cut(variant, "=")
		env := map[string]string{name: value}
		if run := os.Getenv(config.RunIDVariable); run != "" { // each job needs a meeting place of its own
			env[config.RunIDVariable] = fmt.Sprint(run, "V", i)
		}
		if err := withEnv(env, add); err != nil {
			return fmt.Errorf("joining with %s: %w", variant, err)
		}
	}
	return nil
}

// withEnv changes the environment while f runs. A variable that was unset is left empty, which is the same to goccl.
func withEnv(env map[string]string, f func() error) (err error) {
	for name, value := range env {
		old := os.Getenv(name)
		defer func() { err = errors.Join(err, os.Setenv(name, old)) }()
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	return f()
}

func (r *Rank) closeAll() (err error) {
	for _, c := range r.comms {
		err = errors.Join(err, c.Close())
	}
	return err
}
