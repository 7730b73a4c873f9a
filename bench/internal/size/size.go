// Package size reads and writes byte counts such as 8, 64K and 1.5G.
package size

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// Bytes is a number of bytes. A pointer to one is a flag value.
type Bytes int

const (
	suffixes = "KMG"
	limit    = 1 << 42
)

var syntax = regexp.MustCompile(`^(\d+\.?\d*|\.\d+) *(?:([KMG])(?:I?B)?|B)?$`)

// Set reads a number with an optional K, M or G, which are powers of 1024.
func (b *Bytes) Set(text string) error {
	parts := syntax.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(text)))
	if parts == nil {
		return errors.New("want a size such as 8, 64K, 128M or 1.5G")
	}
	value, err := strconv.ParseFloat(parts[1], 64)
	if parts[2] != "" {
		value = math.Ldexp(value, 10*(1+strings.Index(suffixes, parts[2])))
	}
	if err != nil || value > limit {
		return errors.New("the greatest size is " + Bytes(limit).String())
	}
	*b = Bytes(value)
	return nil
}

// String uses the greatest suffix that loses nothing.
func (b Bytes) String() string {
	suffix := ""
	for i := 0; i < len(suffixes) && b > 0 && b%1024 == 0; i++ {
		b, suffix = b/1024, suffixes[i:i+1]
	}
	return strconv.Itoa(int(b)) + suffix
}

// Type names the value in a flag's help.
func (Bytes) Type() string { return "size" }

// maxSweep bounds the sizes in a sweep.
const maxSweep = 100_000

// Sweep returns the sizes from first up to last. Each is factor times the one
// before or, if factor is 1, step more.
func Sweep(first, last, step Bytes, factor int) ([]Bytes, error) {
	switch {
	case first > last:
		return nil, errors.New("-b " + first.String() + " is greater than -e " + last.String())
	case first == last:
		return []Bytes{first}, nil
	case factor > 1 && first == 0:
		return nil, errors.New("-f cannot multiply its way up from -b 0")
	case factor <= 1 && step == 0:
		return nil, errors.New("-i must be positive")
	case factor <= 1 && (last-first)/step >= maxSweep:
		return nil, errors.New("-i " + step.String() + " gives over " + strconv.Itoa(maxSweep) + " sizes: use a greater step, or -f")
	}
	var sizes []Bytes
	for b := first; b <= last; {
		sizes = append(sizes, b)
		switch {
		case factor <= 1:
			b += step
		case b > last/Bytes(factor):
			return sizes, nil
		default:
			b *= Bytes(factor)
		}
	}
	return sizes, nil
}
