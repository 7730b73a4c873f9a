package config

import (
	"strings"
	"testing"

	"github.com/goccl/goccl/internal/ports"
)

func parseAssignments(assignments string) (*Config, error) {
	env := map[string]string{}
	for assignment := range strings.SplitSeq(assignments, ";") {
		name, value, _ := strings.Cut(assignment, "=")
		env[name] = value
	}
	return Parse(func(name string) (string, bool) {
		value, set := env[name]
		return value, set
	})
}

func TestSocketSettings(t *testing.T) {
	for env, want := range map[string]Sockets{
		"NCCL_SOCKET_NTHREADS=2;NCCL_NSOCKS_PERTHREAD=8": {Count: 16},
		"NCCL_SOCKET_NTHREADS=4":                         {Count: 4},
		"NCCL_SOCKET_NTHREADS=0;NCCL_NSOCKS_PERTHREAD=1": {Count: 1},
		"NCCL_SOCKET_FAMILY=af_inet6":                    {Family: IPv6},
		"NCCL_SOCKET_FAMILY=AF_INET":                     {Family: IPv4},
		"GOCCL_PORT_RANGE=20000 - 20099":                 {Ports: ports.Range{Low: 20000, High: 20099}},
		"GOCCL_PORT_RANGE=65534:65535":                   {Ports: ports.Range{Low: 65534, High: 65535}},
		"GOCCL_ENCRYPT=true":                             {Encrypt: true},
	} {
		c, err := parseAssignments(env)
		if err != nil || c.Sockets != want || c.Transports.Has(IB) == want.Encrypt {
			t.Errorf("%s: got %v, %v", env, c, err)
		}
	}
	for env, want := range map[string]string{
		"NCCL_SOCKET_NTHREADS=16;NCCL_NSOCKS_PERTHREAD=8": "is 128, over the limit of 64",
		"NCCL_SOCKET_FAMILY=6":                            "AF_INET6",
		"GOCCL_PORT_RANGE=20000":                          "two rising ports",
		"GOCCL_PORT_RANGE=0-9":                            "two rising ports",
		"GOCCL_PORT_RANGE=9-8":                            "two rising ports",
		"GOCCL_PORT_RANGE=9-65536":                        "two rising ports",
	} {
		if _, err := parseAssignments(env); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", env, err, want)
		}
	}
}
