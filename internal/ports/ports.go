// Package ports opens TCP listeners on the ports that a firewall lets through.
package ports

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Range includes both ends. The zero value leaves the choice to the kernel.
type Range struct{ Low, High int }

// Parse reads "low-high", or "low:high" as iptables writes it.
func Parse(text string) (Range, error) {
	first, last, _ := strings.Cut(strings.Replace(text, ":", "-", 1), "-")
	low, lowErr := strconv.ParseUint(strings.TrimSpace(first), 10, 16)
	high, highErr := strconv.ParseUint(strings.TrimSpace(last), 10, 16)
	if lowErr != nil || highErr != nil || low == 0 || low >= high {
		return Range{}, errors.New("want two rising ports from 1 to 65535, such as 20000-20099")
	}
	return Range{int(low), int(high)}, nil
}

// Listen takes the lowest free port that is not reserved. An empty host is every address.
func (r Range) Listen(ctx context.Context, host string, reserved ...int) (net.Listener, error) {
	for port := r.Low; port <= r.High; port++ {
		if port != 0 && slices.Contains(reserved, port) {
			continue
		}
		l, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(port)))
		if port == 0 || !errors.Is(err, syscall.EADDRINUSE) {
			return l, err
		}
	}
	return nil, fmt.Errorf("every port of GOCCL_PORT_RANGE=%d-%d is taken: allow two for each rank of a host, and one more", r.Low, r.High)
}
