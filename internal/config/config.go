// Package config reads goccl's settings from the environment and from NCCL's
// conf files. They are parsed once and handed down; no other package reads
// NCCL_* or GOCCL_* settings.
package config

import (
	"errors"
	"fmt"
	"log/slog"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Config holds every setting. Get one from Load or Parse: the zero value
// allows no transport and no algorithm.
type Config struct {
	Transports   Transports              // what the settings leave; WhyNot explains the rest
	Algorithms   [Collectives]Algorithms // never empty
	Protocols    [Collectives]Protocols  // never empty
	Reproducible bool
	Hierarchy    Hierarchy
	Strict       bool // a downgrade is an error
	InlineProbe  bool // P2P is proven without a child process

	HostID string // replaces the host's identity if set
	CommID string // host:port of rank 0, or ""
	Token  string // secret

	Interfaces Filter // network interfaces
	HCAs       Filter // RDMA ports
	RDMA       RDMA
	Sockets    Sockets

	Device  int           // CUDA device, -1 if unset
	MaxCTAs int           // cap on thread blocks per rank, 0 if unset
	Silence time.Duration // how long a rank may be silent before it counts as dead

	TopoFile     string
	TopoOverlay  string
	TopoDumpFile string
	TopoDumpRank int
	P2PLevel     string // path type such as "PXB", "" if unset
	GDRLevel     string // likewise
	CrossNIC     int    // 0 same NIC on every host, 1 any, 2 prefer the same

	Debug     slog.Level
	DebugFile string // %h and %p not yet expanded

	Given   []Value  // the settings in force, secrets hidden
	Notes   []string // settings passed over, for the INFO log
	Unknown []string // names with our prefixes that are no settings

	whyNot [len(transportNames)]string // by bit position
}

// Load reads the process environment, then NCCL_CONF_FILE or ~/.nccl.conf,
// then /etc/nccl.conf. The first of them to give a setting wins.
func Load() (*Config, error) {
	var userFile string
	if home, err := os.UserHomeDir(); err == nil {
		userFile = filepath.Join(home, ".nccl.conf")
	}
	env := environment(os.LookupEnv)
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		env.names = append(env.names, name)
	}
	return load(env, userFile, "/etc/nccl.conf")
}

// Parse is Load with lookup as the environment. It reads no file unless lookup
// names one in NCCL_CONF_FILE.
func Parse(lookup func(string) (string, bool)) (*Config, error) {
	return load(environment(lookup), "", "")
}

func load(env source, userFile, systemFile string) (*Config, error) {
	c := &Config{
		Transports: AllTransports,
		Algorithms: forAll(AllAlgorithms),
		Protocols:  forAll(AllProtocols),
		Device:     -1,
		Silence:    10 * time.Second,
		CrossNIC:   2,
		RDMA:       defaultRDMA,
		Debug:      slog.LevelWarn,
	}
	sources, err := c.sources(env, userFile, systemFile)
	if err != nil {
		return nil, err
	}
	var errs []error
	for _, s := range settings {
		v, ok := s.find(sources...)
		if !ok {
			continue
		}
		shown := v
		if s.Secret {
			shown.Text = "(hidden)"
		}
		c.Given = append(c.Given, shown)
		if err := s.apply(c, v); err != nil {
			errs = append(errs, shown.wrap(err))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	c.noteUnused(sources)
	return c, nil
}

// noteUnused gives names only: a misspelt GOCCL_TOKEN is still a secret.
func (c *Config) noteUnused(sources []source) {
	var unused []string
	for _, src := range sources {
		for _, name := range src.names {
			ours := strings.HasPrefix(name, ncclPrefix) || strings.HasPrefix(name, gocclPrefix)
			known := slices.ContainsFunc(settings, func(s Setting) bool { return slices.Contains(s.names(), name) })
			if ours && !known && name != RunIDVariable {
				unused = append(unused, name)
			}
		}
	}
	slices.Sort(unused)
	c.Unknown = slices.Compact(unused)
	for _, name := range c.Unknown {
		c.notef("%s is passed over: goccl has no such setting", name)
	}
}

func (c *Config) notef(format string, args ...any) {
	c.Notes = append(c.Notes, fmt.Sprintf(format, args...))
}

// forbid removes t and remembers v as the reason, unless there is one already.
func (c *Config) forbid(t Transports, v Value) {
	for rest := t & c.Transports; rest != 0; rest &= rest - 1 {
		c.whyNot[bits.TrailingZeros8(uint8(rest))] = v.String()
	}
	c.Transports &^= t
}

// WhyNot names the settings that rule out t, such as "NCCL_SHM_DISABLE=1".
// It returns "" if all of t is allowed.
func (c *Config) WhyNot(t Transports) string {
	var reasons []string
	for i, why := range c.whyNot {
		if !(t &^ c.Transports).Has(1 << i) {
			continue
		}
		if why == "" {
			why = transportNames[i] + " is turned off"
		}
		if !slices.Contains(reasons, why) {
			reasons = append(reasons, why)
		}
	}
	return strings.Join(reasons, ", ")
}

// String lists the settings in force. Printing a Config never shows the token.
func (c Config) String() string {
	given := make([]string, len(c.Given))
	for i, v := range c.Given {
		given[i] = v.String()
	}
	return strings.Join(given, " ")
}

// LogValue keeps the token out of structured logs.
func (c Config) LogValue() slog.Value { return slog.StringValue(c.String()) }
