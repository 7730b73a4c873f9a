package config

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/goccl/goccl/internal/ports"
)

// MaxSockets is the most sockets in one link.
const MaxSockets = 64

// Sockets holds the settings of TCP connections. The zero value is the default.
type Sockets struct {
	Family  Family
	Ports   ports.Range
	Count   int // sockets in a link, 0 if unset
	Encrypt bool
}

// Family is a version of IP, as the suffix of a network's name. The zero value allows both.
type Family string

// The families.
const (
	IPv4 Family = "4"
	IPv6 Family = "6"
)

// Has reports whether ip is of the family.
func (f Family) Has(ip netip.Addr) bool { return f == "" || ip.Is4() == (f == IPv4) }

func parseFamily(text string) (Family, error) {
	switch strings.ToUpper(text) {
	case "AF_INET":
		return IPv4, nil
	case "AF_INET6":
		return IPv6, nil
	case "AF_UNSPEC":
		return "", nil
	}
	return "", errors.New("want AF_INET or AF_INET6")
}

// multiplySockets applies either factor of the number of sockets.
func multiplySockets(c *Config, v Value) error {
	factor, err := intUpTo(MaxSockets)(v.Text)
	if err != nil || factor == 0 {
		return err
	}
	if c.Sockets.Count = max(1, c.Sockets.Count) * factor; c.Sockets.Count > MaxSockets {
		return fmt.Errorf("NCCL_SOCKET_NTHREADS times NCCL_NSOCKS_PERTHREAD is %d, over the limit of %d", c.Sockets.Count, MaxSockets)
	}
	return nil
}

func applyEncrypt(c *Config, v Value) (err error) {
	if c.Sockets.Encrypt, err = parseBool(v.Text); c.Sockets.Encrypt {
		c.forbid(IB, v)
	}
	return err
}
