package topo

import (
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits of a topology file. One that exceeds any is refused.
const (
	MaxFileBytes = 4 << 20
	MaxDepth     = 32 // of nested elements
	MaxElements  = 1 << 15
	MaxGPUs      = 256
	MaxNICs      = 1024 // ports and interfaces
	MaxNUMANodes = 256
)

// A FileError says where a topology file is broken.
type FileError struct {
	File string
	Line int // from 1; 0 if the file as a whole is at fault
	Err  error
}

func (e *FileError) Error() string {
	if e.Line == 0 {
		return fmt.Sprintf("topology file %s: %v", e.File, e.Err)
	}
	return fmt.Sprintf("topology file %s:%d: %v", e.File, e.Line, e.Err)
}

func (e *FileError) Unwrap() error { return e.Err }

// readFile reads one byte past the limit, so that parse sees the excess.
func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("topology file: %w", err)
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, MaxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("topology file: %w", err)
	}
	return data, nil
}

// comment is matched ahead of the XML decoder, which unlike NCCL refuses a
// comment with a row of dashes in it.
var comment = regexp.MustCompile(`(?s)<!--.*?-->`)

type parser struct {
	root     *element
	open     []*element     // nil for an unknown element and everything in it
	defined  map[string]int // line of each thing that must be unique
	host     string
	elements int
	notes    []string
}

// parse returns the element tree of a file, and notes on what it left out.
func parse(file string, data []byte) (*element, []string, error) {
	if len(data) > MaxFileBytes {
		return nil, nil, &FileError{file, 0, fmt.Errorf("larger than the limit of %d MiB", MaxFileBytes>>20)}
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	if err != nil {
		return nil, nil, &FileError{file, 0, err}
	}
	text = comment.ReplaceAllFunc(text, func(c []byte) []byte {
		return bytes.Repeat([]byte("\n"), bytes.Count(c, []byte("\n")))
	})
	d := xml.NewDecoder(bytes.NewReader(text))
	// The text is UTF-8 by now, whatever it declares.
	d.CharsetReader = func(_ string, r io.Reader) (io.Reader, error) { return r, nil }

	p := parser{defined: map[string]int{}}
	for {
		line, _ := d.InputPos()
		token, err := d.Token()
		if errors.Is(err, io.EOF) {
			break
		}
		if syntax, ok := errors.AsType[*xml.SyntaxError](err); ok {
			line, err = syntax.Line, errors.New(syntax.Msg)
		}
		if text, ok := token.(xml.CharData); ok {
			line += bytes.Count(text[:len(text)-len(bytes.TrimLeft(text, " \t\n"))], []byte("\n"))
		}
		if err == nil {
			err = p.take(token, line)
		}
		if err != nil {
			return nil, nil, &FileError{file, line, err}
		}
	}
	if p.root == nil {
		return nil, nil, &FileError{file, 1, errors.New("no <system> element")}
	}
	if p.root.child("cpu") == nil {
		return nil, nil, &FileError{file, p.root.line, errors.New("<system> holds no <cpu>")}
	}
	return p.root, p.notes, nil
}

func (p *parser) take(token xml.Token, line int) error {
	switch t := token.(type) {
	case xml.StartElement:
		if len(p.open) == MaxDepth {
			return fmt.Errorf("elements nest deeper than the limit of %d", MaxDepth)
		}
		if p.elements++; p.elements > MaxElements {
			return fmt.Errorf("more elements than the limit of %d", MaxElements)
		}
		e, err := p.start(t, line)
		p.open = append(p.open, e)
		return err
	case xml.EndElement:
		p.open = p.open[:len(p.open)-1]
	case xml.CharData:
		// Inside the root, text is most likely an element that lost its "<".
		if text := bytes.TrimSpace(t); len(text) > 0 && len(p.open) > 0 && p.open[len(p.open)-1] != nil {
			return fmt.Errorf("stray text %.40q", text)
		}
	}
	return nil
}

func (p *parser) start(t xml.StartElement, line int) (*element, error) {
	name := t.Name.Local
	rule, known := schema[name]
	parent := newElement("")
	switch {
	case len(p.open) > 0:
		parent = p.open[len(p.open)-1]
	case p.root != nil:
		return nil, fmt.Errorf("<%.40s> follows </system>; a file describes one host", name)
	case name != "system":
		return nil, fmt.Errorf("the root element is <%.40s>, want <system>", name)
	}
	switch {
	case parent == nil:
		return nil, nil
	case !known:
		p.notes = append(p.notes, fmt.Sprintf("the unknown element <%.40s> on line %d is ignored", name, line))
		return nil, nil
	case !slices.Contains(rule.parents, parent.name):
		return nil, fmt.Errorf("<%s> cannot be inside <%s>", name, parent.name)
	}
	e, err := rule.read(t)
	if err != nil {
		return nil, err
	}
	e.line = line
	if p.root == nil {
		p.root = e
	}
	return parent.add(e), p.checkUnique(e, parent)
}

func (r elementRule) read(t xml.StartElement) (*element, error) {
	e := newElement(t.Name.Local)
	for _, a := range t.Attr {
		if a.Name.Space != "" || a.Name.Local == "xmlns" {
			continue
		}
		if _, twice := e.attrs[a.Name.Local]; twice {
			return nil, fmt.Errorf("<%s> has %.40s twice", e.name, a.Name.Local)
		}
		value, err := r.canonical(a.Name.Local, a.Value)
		if err != nil {
			return nil, fmt.Errorf("<%s> has %.40s=%.40q: %w", e.name, a.Name.Local, a.Value, err)
		}
		e.set(a.Name.Local, value)
	}
	if r.required != "" && e.attrs[r.required] == "" {
		return nil, fmt.Errorf("<%s> has no %s", e.name, r.required)
	}
	return e, nil
}

func (p *parser) checkUnique(e, parent *element) error {
	var things []string
	switch e.name {
	case "cpu":
		if host := e.attrs["host_hash"]; p.host == "" {
			p.host = host
		} else if host != "" && host != p.host {
			return errors.New("a second host_hash; a file describes one host")
		}
	case "pci":
		things = append(things, "PCI device "+e.attrs["busid"])
	case "gpu":
		things = append(things, "the GPU at "+parent.attrs["busid"])
		if dev := e.attrs["dev"]; dev != "" {
			things = append(things, "GPU dev "+dev)
		}
	}
	for _, thing := range things {
		if first, ok := p.defined[thing]; ok {
			return fmt.Errorf("%s is already on line %d", thing, first)
		}
		p.defined[thing] = e.line
	}
	return nil
}

// checkCounts runs after inference, which may add devices.
func checkCounts(file string, root *element) error {
	for _, limit := range []struct {
		name string
		most int
	}{{"cpu", MaxNUMANodes}, {"gpu", MaxGPUs}, {"net", MaxNICs}} {
		n := 0
		for e, parent := range root.all(limit.name) {
			if n++; n > limit.most {
				return &FileError{file, max(e.line, parent.line), fmt.Errorf("more <%s> than the limit of %d", limit.name, limit.most)}
			}
		}
	}
	return nil
}
