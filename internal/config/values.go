package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

var (
	pathTypes       = []string{"LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"}
	legacyPathTypes = []string{"LOC", "PIX", "PXB", "PHB", "SYS"}
	hostName        = regexp.MustCompile(`^\w[\w.-]*$`)
)

func parseText(text string) (string, error) {
	if strings.ContainsFunc(text, unicode.IsControl) {
		return "", errors.New("holds a control character")
	}
	return text, nil
}

// intUpTo parses integers as NCCL does, hexadecimal and octal included.
func intUpTo(limit int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := strconv.ParseInt(text, 0, 0)
		if err != nil || n < 0 || int(n) > limit {
			return 0, fmt.Errorf("want a whole number from 0 to %d", limit)
		}
		return int(n), nil
	}
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	n, err := intUpTo(1)(text)
	if err != nil {
		return false, errors.New("want 0 or 1")
	}
	return n == 1, nil
}

func parseNonZero(text string) (bool, error) {
	if n, err := strconv.ParseInt(text, 0, 64); err == nil {
		return n != 0, nil
	}
	return parseBool(text)
}

func parsePathType(text string) (string, error) {
	if name := strings.ToUpper(text); slices.Contains(pathTypes, name) {
		return name, nil
	}
	if n, err := strconv.ParseUint(text, 0, 31); err == nil {
		return legacyPathTypes[min(int(n), len(legacyPathTypes)-1)], nil
	}
	return "", fmt.Errorf("want one of %s, or a number from 0", strings.Join(pathTypes, ", "))
}

// IsHost reports whether text is a host name or an IP address, with no port
// and no brackets.
func IsHost(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil || hostName.MatchString(text)
}

func parseHostPort(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil || !IsHost(host) {
		return "", errors.New("want host:port, ipv4:port or [ipv6]:port")
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return "", errors.New("want a port from 1 to 65535")
	}
	return text, nil
}

func applySilence(c *Config, v Value) error {
	d, err := time.ParseDuration(v.Text)
	if _, notNumber := strconv.ParseFloat(v.Text, 64); notNumber == nil {
		d, err = time.ParseDuration(v.Text + "s")
	}
	if err != nil || d <= 0 {
		return errors.New("want a time above zero, such as 30s or 2m")
	}
	c.Silence = d
	return nil
}

// splitList splits at commas and spaces, and drops empty items.
func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// setNames joins the names of the bits that are set.
func setNames(set uint8, names []string) string {
	var in []string
	for i, name := range names {
		if set&(1<<i) != 0 {
			in = append(in, name)
		}
	}
	if in == nil {
		return "none"
	}
	return strings.Join(in, ",")
}

// indexFold is slices.Index without regard to case.
func indexFold(names []string, name string) int {
	return slices.IndexFunc(names, func(n string) bool { return strings.EqualFold(n, name) })
}
