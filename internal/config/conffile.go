package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxConfSize is the largest conf file accepted, in bytes.
const maxConfSize = 1 << 20

var (
	assignment      = regexp.MustCompile(`^(?:export[\s\p{Zs}]+)?([A-Za-z_]\w*)[\s\p{Zs}]*=(.*)$`)
	trailingComment = regexp.MustCompile(`[\s\p{Zs}]#.*`)
	lineEndings     = strings.NewReplacer("\r\n", "\n", "\r", "\n")
)

// readConf parses a file of NAME=value lines. As in NCCL, the first line to set
// a name wins. Errors do not quote the line, which may hold the token.
func (c *Config) readConf(path string) (source, error) {
	text, err := readText(path)
	if err != nil {
		return source{}, err
	}
	values := map[string]Value{}
	src := source{get: func(name string) Value { return values[name] }}
	for i, line := range strings.Split(lineEndings.Replace(text), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		v, err := parseAssignment(line)
		v.Origin = fmt.Sprintf("%s:%d", path, i+1)
		switch first := values[v.Name]; {
		case err != nil:
			return source{}, fmt.Errorf("%s: %w", v.Origin, err)
		case first.Text == "":
			values[v.Name] = v
			src.names = append(src.names, v.Name)
		case first.Text != v.Text:
			c.notef("%s at %s is passed over: %s sets it first", v.Name, v.Origin, first.Origin)
		}
	}
	return src, nil
}

func readText(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxConfSize+1))
	if err != nil {
		return "", err
	}
	if len(data) > maxConfSize {
		return "", fmt.Errorf("%s: a conf file may be at most %d MiB", path, maxConfSize>>20)
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return string(data), nil
}

func parseAssignment(line string) (Value, error) {
	m := assignment.FindStringSubmatch(line)
	if m == nil {
		return Value{}, errors.New("want NAME=value, or a comment that starts with #")
	}
	name, text := strings.ToUpper(m[1]), strings.TrimSpace(m[2])
	if strings.IndexAny(text, "“”‘’„") == 0 {
		return Value{}, fmt.Errorf("%s has typographic quotes: use \" or '", name)
	}
	if text == "" || !isQuote(text[0]) {
		return Value{Name: name, Text: strings.TrimSpace(trailingComment.ReplaceAllString(m[2], ""))}, nil
	}
	quoted, rest, closed := strings.Cut(text[1:], text[:1])
	if !closed {
		return Value{}, fmt.Errorf("%s lacks its closing quote", name)
	}
	if rest = strings.TrimSpace(rest); rest != "" && rest[0] != '#' {
		return Value{}, fmt.Errorf("%s has text after its closing quote", name)
	}
	return Value{Name: name, Text: strings.TrimSpace(quoted)}, nil
}
