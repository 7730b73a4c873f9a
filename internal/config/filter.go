package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Filter is one of NCCL's device lists. The zero value matches everything.
type Filter struct {
	text             string
	include, exclude []pattern
}

type pattern struct {
	name  string // a prefix unless exact
	exact bool
	port  int // 0 is any
}

// deviceEntry is name[:port[:rail[:plane]]].
var deviceEntry = regexp.MustCompile(`^([\pL\pN_.@+-]+)(?::(\d{0,5})(?::-?\d*){0,2})?$`)

// Set reports whether the user gave a list.
func (f Filter) Set() bool { return f.text != "" }

// Names reports whether the list asks for some devices, and does not only exclude.
func (f Filter) Names() bool { return f.include != nil }

// String returns the list as the user gave it.
func (f Filter) String() string { return f.text }

// Match reports whether the list allows a device. Ports count from 1; pass 0
// for a device that has none.
func (f Filter) Match(name string, port int) bool {
	matches := func(p pattern) bool {
		named := name == p.name || !p.exact && strings.HasPrefix(name, p.name)
		return named && (p.port == 0 || port <= 0 || p.port == port)
	}
	included := f.include == nil || slices.ContainsFunc(f.include, matches)
	return included && !slices.ContainsFunc(f.exclude, matches)
}

// parseFilter lets ^ and = stand before any entry; each holds to the list's end.
func parseFilter(text string) (Filter, error) {
	f := Filter{text: text}
	var exclude, exact bool
	for _, item := range splitList(text) {
		entry := strings.TrimLeft(item, "^=")
		markers := item[:len(item)-len(entry)]
		exclude = exclude || strings.Contains(markers, "^")
		exact = exact || strings.Contains(markers, "=")
		if entry == "" {
			continue
		}
		m := deviceEntry.FindStringSubmatch(entry)
		if m == nil {
			return Filter{}, fmt.Errorf("%q is not name or name:port (names are prefixes, with commas between them)", entry)
		}
		port, _ := strconv.Atoi(m[2]) // digits, or "" for any
		if p := (pattern{name: m[1], exact: exact, port: port}); exclude {
			f.exclude = append(f.exclude, p)
		} else {
			f.include = append(f.include, p)
		}
	}
	if f.include == nil && f.exclude == nil {
		if !exclude {
			return Filter{}, errors.New("names no device")
		}
		f.exclude = []pattern{{}} // as in NCCL, a lone ^ excludes everything
	}
	return f, nil
}

// parseInterfaces drops ports, which interfaces do not have.
func parseInterfaces(text string) (Filter, error) {
	f, err := parseFilter(text)
	for _, list := range [][]pattern{f.include, f.exclude} {
		for i := range list {
			list[i].port = 0
		}
	}
	return f, err
}
