package config

import (
	"fmt"
	"strconv"
)

// RDMA holds the settings of queue pairs.
type RDMA struct {
	GIDIndex int // -1 if unset
	// A packet is sent again after 4.096 µs << Timeout, Retries times. A Timeout of 0 is never.
	Timeout, Retries           int
	TrafficClass, ServiceLevel int
	PKeyIndex                  int
	QPs                        int // per link and NIC
	GPURead                    int // 1 if NICs may read a GPU's memory, 0 if not, -1 if unset
}

var defaultRDMA = RDMA{GIDIndex: -1, Timeout: 20, Retries: 7, QPs: 1, GPURead: -1}

// orUnset is intUpTo for a setting that NCCL leaves unset at -1.
func orUnset(unset, limit int) func(string) (int, error) {
	return func(text string) (int, error) {
		if text == strconv.Itoa(-1) {
			return unset, nil
		}
		return intUpTo(limit)(text)
	}
}

func parseRDMATimeout(text string) (int, error) {
	n, err := intUpTo(255)(text)
	if n > 31 {
		n = 0
	}
	return n, err
}

// parseGPURead takes a negative number for unset, as NCCL does.
func parseGPURead(text string) (int, error) {
	if n, err := strconv.Atoi(text); err == nil && n < 0 {
		return -1, nil
	}
	on, err := parseNonZero(text)
	if !on {
		return 0, err
	}
	return 1, err
}

func parseQPs(text string) (int, error) {
	const most = 128
	if n, _ := intUpTo(most)(text); n > 0 {
		return n, nil
	}
	return 0, fmt.Errorf("want a whole number from 1 to %d", most)
}

// parseRetries takes more than the 7 that a NIC can count, since cluster scripts ask for it.
func parseRetries(text string) (int, error) {
	n, err := intUpTo(255)(text)
	return min(n, 7), err
}
