package topo

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// PCI class prefixes. NVLink ends at a POWER CPU have a class of NCCL's making.
const (
	classGPU      = "0x03"
	classNIC      = "0x02"
	classNVSwitch = "0x068000"
	classCPU      = "0x068001"
	vendorNVIDIA  = "0x10de"
)

// A canonicalizer checks an attribute and returns its one spelling, or "" if
// the value says that nothing is known.
type canonicalizer func(string) (string, error)

type elementRule struct {
	parents  []string
	required string
	attrs    map[string]canonicalizer
}

var gpuLinkRule = elementRule{[]string{"gpu"}, "count", map[string]canonicalizer{
	"target": canonicalBusID, "count": between(0, 1024), "tclass": hexDigits(6),
}}

// schema covers NCCL's format, RCCL's xgmi, and three attributes of goccl's that
// NCCL ignores: uuid and p2p on a gpu, and assumed on whatever was inferred.
var schema = map[string]elementRule{
	"system": {[]string{""}, "", map[string]canonicalizer{"version": between(1, 2)}},
	"cpu": {[]string{"system"}, "numaid", map[string]canonicalizer{
		"numaid": between(-1, 1<<16), "affinity": canonicalMask,
		"familyid": between(-1, 1<<16), "modelid": between(-1, 1<<16),
	}},
	"pci": {[]string{"cpu", "pci"}, "busid", map[string]canonicalizer{
		"busid": canonicalBusID, "class": hexDigits(6),
		"vendor": hexDigits(4), "device": hexDigits(4),
		"subsystem_vendor": hexDigits(4), "subsystem_device": hexDigits(4),
		"link_speed": canonicalLinkSpeed, "link_width": canonicalLinkWidth,
	}},
	"pcilink": {[]string{"pci"}, "target", map[string]canonicalizer{"target": canonicalBusID}},
	"gpu": {[]string{"pci"}, "", map[string]canonicalizer{
		"dev": between(0, 1<<16), "sm": between(0, 1<<16), "gdr": between(0, 1), "p2p": between(0, 1),
	}},
	"nvlink": gpuLinkRule,
	"xgmi":   gpuLinkRule,
	"c2c": {[]string{"gpu"}, "", map[string]canonicalizer{
		"count": between(0, 1024), "bw": between(0, 1<<30),
	}},
	"nic": {[]string{"cpu", "pci"}, "", nil},
	"net": {[]string{"nic"}, "", map[string]canonicalizer{
		"dev": between(0, 1<<30), "speed": between(-1, 1<<30), "port": between(0, 1<<16), "gdr": between(0, 7),
	}},
}

const maxValueLength = 4096 // holds the affinity mask of 8192 CPUs

func (r elementRule) canonical(name, value string) (string, error) {
	value = strings.TrimSpace(value)
	check := r.attrs[name]
	switch {
	case len(value) > maxValueLength:
		return "", fmt.Errorf("want at most %d bytes", maxValueLength)
	case strings.ContainsFunc(value, unicode.IsControl):
		return "", errors.New("want no control characters")
	case value == "" || check == nil:
		return value, nil
	}
	return check(strings.ToLower(value))
}

func between(low, high int64) canonicalizer {
	return func(s string) (string, error) {
		base := 10
		if digits, ok := strings.CutPrefix(s, "0x"); ok {
			s, base = digits, 16
		}
		n, err := strconv.ParseInt(s, base, 64)
		if err != nil || n < low || n > high {
			return "", fmt.Errorf("want a whole number from %d to %d", low, high)
		}
		return strconv.FormatInt(n, 10), nil
	}
}

// hexDigits keeps leading zeros as they are, since a class may be a prefix.
func hexDigits(most int) canonicalizer {
	return func(s string) (string, error) {
		s = strings.TrimPrefix(s, "0x")
		if _, err := strconv.ParseUint(s, 16, 32); err != nil || len(s) > most {
			return "", fmt.Errorf("want up to %d hexadecimal digits", most)
		}
		return "0x" + s, nil
	}
}

var busIDPattern = regexp.MustCompile(`^(?:([[:xdigit:]]{1,8}):)?([[:xdigit:]]{2}:[[:xdigit:]]{2}\.[[:xdigit:]])$`)

// canonicalBusID spells a bus id as sysfs does. NVML pads the domain to eight
// digits and lspci leaves it out.
func canonicalBusID(s string) (string, error) {
	parts := busIDPattern.FindStringSubmatch(strings.ToLower(s))
	if parts == nil {
		return "", errors.New("want a PCI address such as 0000:3b:00.0")
	}
	return fmt.Sprintf("%04s:%s", strings.TrimLeft(parts[1], "0"), parts[2]), nil
}

func compareBusIDs(a, b string) int {
	if len(a) != len(b) {
		return len(a) - len(b)
	}
	return strings.Compare(a, b)
}

// transferRates holds the GT/s of each PCIe generation, Gen1 first.
var transferRates = []float64{2.5, 5, 8, 16, 32, 64, 128}

// generation reads "16 GT/s" or "16.0 GT/s PCIe" as 4, and anything else as 0.
func generation(speed string) int {
	number, _, _ := strings.Cut(strings.ToLower(speed), "gt/s")
	rate, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil {
		return 0
	}
	return slices.Index(transferRates, rate) + 1
}

// linkSpeed is the inverse of generation.
func linkSpeed(gen int) string {
	if gen < 1 || gen > len(transferRates) {
		return ""
	}
	return fmt.Sprintf("%.1f GT/s PCIe", transferRates[gen-1])
}

func canonicalLinkSpeed(s string) (string, error) {
	gen := generation(s)
	if gen == 0 && !strings.HasPrefix(s, "unknown") {
		return "", errors.New("want a PCIe rate such as 16.0 GT/s")
	}
	return linkSpeed(gen), nil
}

// linkWidth gives "" for what sysfs reports when there is no link: 0, 63 or 255.
func linkWidth(lanes int) string {
	if lanes < 1 || lanes > 32 {
		return ""
	}
	return strconv.Itoa(lanes)
}

func canonicalLinkWidth(s string) (string, error) {
	lanes, err := strconv.ParseUint(s, 10, 8)
	if err != nil {
		return "", errors.New("want a number of lanes such as 16")
	}
	return linkWidth(int(lanes)), nil
}

var maskPattern = regexp.MustCompile(`^[[:xdigit:]]+(,[[:xdigit:]]{1,8})*$`)

func canonicalMask(s string) (string, error) {
	if !maskPattern.MatchString(s) {
		return "", errors.New("want a hexadecimal CPU mask such as 0000ffff,0000ffff")
	}
	return s, nil
}

// maskCPUs lists the CPUs of a mask. Each group after a comma is 32 CPUs.
func maskCPUs(mask string) []int {
	var digits strings.Builder
	for group := range strings.SplitSeq(mask, ",") {
		fmt.Fprintf(&digits, "%08s", group)
	}
	bits, ok := new(big.Int).SetString(digits.String(), 16)
	if !ok {
		return nil
	}
	var cpus []int
	for cpu := range bits.BitLen() {
		if bits.Bit(cpu) == 1 {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
