package config

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"
)

// Value is a setting as the user gave it.
type Value struct {
	Name   string // as spelt: NCCL_X or GOCCL_X
	Text   string
	Origin string // "file:line", or "" for the environment
}

// String returns NAME=text, with the file and line if it came from a file.
func (v Value) String() string {
	if v.Origin == "" {
		return v.Name + "=" + v.Text
	}
	return fmt.Sprintf("%s=%s (%s)", v.Name, v.Text, v.Origin)
}

func (v Value) wrap(err error) error {
	if v.Origin == "" {
		return fmt.Errorf("%s=%.200q: %w", v.Name, v.Text, err)
	}
	return fmt.Errorf("%s: %s=%.200q: %w", v.Origin, v.Name, v.Text, err)
}

// A source is the environment or one conf file.
type source struct {
	get   func(name string) Value // Text is "" if unset
	names []string                // every name it holds, where that is known
}

func environment(lookup func(string) (string, bool)) source {
	return source{get: func(name string) Value {
		text, _ := lookup(name)
		return Value{Name: name, Text: Clean(text)}
	}}
}

// Clean strips what environment files leave round a value: spaces, a carriage
// return, and one pair of quotes.
func Clean(text string) string {
	text = strings.TrimSpace(text)
	if n := len(text); n >= 2 && isQuote(text[0]) && text[n-1] == text[0] {
		return strings.TrimSpace(text[1 : n-1])
	}
	return text
}

func isQuote(b byte) bool { return b == '"' || b == '\'' }

// sources returns env and the conf files, strongest first. A file that the
// user named must be readable; the usual ones need not be.
func (c *Config) sources(env source, userFile, systemFile string) ([]source, error) {
	sources := []source{env}
	if named, ok := confFile.find(env); ok {
		file, err := c.readConf(named.Text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", named.Name, err)
		}
		sources, userFile = append(sources, file), ""
	}
	for _, path := range []string{userFile, systemFile} {
		if path == "" {
			continue
		}
		switch file, err := c.readConf(path); {
		case err == nil:
			sources = append(sources, file)
		case errors.Is(err, fs.ErrPermission):
			c.notef("%s is passed over: permission denied", path)
		case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR):
			return nil, err
		}
	}
	return sources, nil
}
