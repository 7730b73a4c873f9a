package config

import (
	"errors"
	"fmt"
	"strings"
)

// Transports is a set of transports.
type Transports uint8

// The transports, in order of preference.
const (
	P2P Transports = 1 << iota
	SHM
	IB
	TCP

	AllTransports = P2P | SHM | IB | TCP
)

var transportNames = [...]string{"p2p", "shm", "ib", "tcp"}

// Has reports whether the set holds all of t.
func (set Transports) Has(t Transports) bool { return set&t == t }

// String returns the set as GOCCL_TRANSPORT takes it, such as "p2p,shm".
func (set Transports) String() string { return setNames(uint8(set), transportNames[:]) }

func applyTransportList(c *Config, v Value) error {
	var allowed Transports
	for _, name := range splitList(strings.ReplaceAll(v.Text, "|", ",")) {
		i := indexFold(transportNames[:], name)
		if i < 0 {
			return fmt.Errorf("unknown transport %q: want any of %v", name, AllTransports)
		}
		allowed |= 1 << i
	}
	if allowed == 0 {
		return errors.New("names no transport")
	}
	c.forbid(^allowed, v)
	return nil
}

func disable(t Transports, parse func(string) (bool, error)) func(*Config, Value) error {
	return func(c *Config, v Value) error {
		off, err := parse(v.Text)
		if off {
			c.forbid(t, v)
		}
		if off && t == P2P {
			c.P2PLevel = "LOC"
		}
		return err
	}
}

func applyP2PLevel(c *Config, v Value) (err error) {
	c.P2PLevel, err = parsePathType(v.Text)
	if c.P2PLevel == "LOC" {
		c.forbid(P2P, v)
	}
	return err
}

func applyNet(c *Config, v Value) error {
	switch strings.ToLower(v.Text) {
	case "ib":
		c.forbid(TCP, v)
	case "socket", "tcp":
		c.forbid(IB, v)
	default:
		c.notef("%v is passed over: goccl loads no network plugins", v)
	}
	return nil
}
