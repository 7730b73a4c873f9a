package launch

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/config"
)

// environ reads a launcher's variables and keeps the first error.
type environ struct {
	getenv func(string) string
	err    error
}

func (e *environ) failf(format string, args ...any) {
	if e.err == nil {
		e.err = fmt.Errorf(format, args...)
	}
}

func (e *environ) text(name string) string { return config.Clean(e.getenv(name)) }

// has reports whether any of names is set.
func (e *environ) has(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return e.text(name) != "" })
}

// id joins variables into a job id, or returns "" if none is set.
func (e *environ) id(names ...string) string {
	var id strings.Builder
	for _, name := range names {
		if e.has(name) {
			fmt.Fprintf(&id, "%s=%q ", name, e.text(name))
		}
	}
	return id.String()
}

func (e *environ) optional(name string, low, high, unset int) int {
	if !e.has(name) {
		return unset
	}
	n, err := strconv.Atoi(e.text(name))
	if err != nil || n < low || n > high {
		e.failf("%s=%q: want a whole number from %d to %d", name, e.text(name), low, high)
		return unset
	}
	return n
}

func (e *environ) count(name string) int { return e.optional(name, 1, math.MaxInt32, 0) }

func (e *environ) host(name string) string {
	host := strings.TrimSuffix(strings.TrimPrefix(e.text(name), "["), "]")
	if host != "" && !config.IsHost(host) {
		e.failf("%s=%q: want a host name or an IP address, with no port", name, e.text(name))
	}
	return host
}

// place reads the three numbers that launchers give. The last may be unset.
func (e *environ) place(launcher, rank, size, localRank string) placement {
	switch {
	case !e.has(rank, size):
		e.failf("started by %s, but %s and %s are not set", launcher, rank, size)
	case !e.has(size):
		e.failf("%s is set but %s is not", rank, size)
	case !e.has(rank):
		e.failf("%s is set but %s is not", size, rank)
	}
	p := placement{launcher: launcher, size: e.count(size)}
	if p.rank = e.optional(rank, 0, math.MaxInt32, 0); p.rank >= p.size {
		e.failf("%s=%d must be below %s=%d: ranks count from 0", rank, p.rank, size, p.size)
	}
	p.localRank = e.optional(localRank, -1, math.MaxInt32, -1)
	return p
}
