package planner

import (
	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/topo"
)

// Rules are the settings that shape a host's layout. The sizes are fixed
// because a Member travels as its bytes.
type Rules struct {
	P2PLevel, GDRLevel topo.PathType
	CrossNIC           int64 // as NCCL_CROSS_NIC
}

// RulesOf returns a rank's rules.
func RulesOf(cfg *config.Config) Rules {
	r := Rules{CrossNIC: int64(cfg.CrossNIC)}
	r.P2PLevel, _ = topo.PathTypeNamed(cfg.P2PLevel) // Auto if unset
	r.GDRLevel, _ = topo.PathTypeNamed(cfg.GDRLevel)
	if !cfg.Transports.Has(config.P2P) {
		r.P2PLevel = topo.LOC
	}
	return r
}

// Options returns the levels as package topo takes them.
func (r Rules) Options() topo.Options {
	return topo.Options{P2PLevel: r.P2PLevel, GDRLevel: r.GDRLevel}
}

// TopoOptions returns all that the settings say about finding a machine.
func TopoOptions(cfg *config.Config) topo.Options {
	opts := RulesOf(cfg).Options()
	opts.File = cfg.TopoFile
	if cfg.HCAs.Set() {
		opts.KeepRDMA = func(device string, port int) bool { return device == "" || cfg.HCAs.Match(device, port) }
	}
	if !cfg.Transports.Has(config.IB) {
		opts.KeepRDMA = func(string, int) bool { return false }
	}
	if cfg.Interfaces.Set() {
		opts.KeepInterface = func(name string) bool { return name == "" || cfg.Interfaces.Match(name, 0) }
	}
	return opts
}

// Rules returns a host's rules: the nearest levels that any of its ranks has set,
// and its first rank's NCCL_CROSS_NIC. A rank that turns p2p off does so for its
// own links alone.
func (j *Job) Rules(host int) Rules {
	nearer := func(a, b topo.PathType) topo.PathType {
		if a == topo.Auto || b == topo.Auto {
			return max(a, b)
		}
		return min(a, b)
	}
	r, anyP2P := Rules{CrossNIC: j.Members[j.Hosts[host][0]].CrossNIC}, false
	for _, rank := range j.Hosts[host] {
		m := &j.Members[rank]
		if r.GDRLevel = nearer(r.GDRLevel, m.GDRLevel); m.P2PLevel != topo.LOC {
			r.P2PLevel, anyP2P = nearer(r.P2PLevel, m.P2PLevel), true
		}
	}
	if !anyP2P {
		r.P2PLevel = topo.LOC
	}
	return r
}
