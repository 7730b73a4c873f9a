package comm

import (
	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/launch"
)

// Launched reports whether a launcher has started this process, even as a job of
// one. A program that can start its own ranks asks before it calls [InitLocal].
// If the environment is faulty the answer is true, and joining gives the error.
func Launched() bool {
	cfg, err := config.Load()
	if err != nil {
		return true
	}
	job, err := launch.Detect(cfg)
	return err != nil || job.Launcher != "none"
}
