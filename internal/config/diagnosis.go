package config

import (
	"errors"
	"strconv"
)

// Entries returns a filter for each device that the list asks for, so that one
// that matches nothing can be named.
func (f Filter) Entries() []Filter {
	entries := make([]Filter, len(f.include))
	for i, p := range f.include {
		entries[i] = Filter{text: p.String(), include: []pattern{p}}
	}
	return entries
}

func (p pattern) String() string {
	if p.port == 0 {
		return p.name
	}
	return p.name + ":" + strconv.Itoa(p.port)
}

// Names returns every spelling of every setting.
func Names() []string {
	names := []string{RunIDVariable}
	for _, s := range settings {
		names = append(names, s.names()...)
	}
	return names
}

func parseInlineProbe(text string) (bool, error) {
	switch indexFold([]string{"child", "inline"}, text) {
	case 0:
		return false, nil
	case 1:
		return true, nil
	}
	return false, errors.New("want child or inline")
}
