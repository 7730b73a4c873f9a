package topo

import (
	"bytes"
	"encoding/xml"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// An element is a node of NCCL's XML format. Its attributes are in canonical
// form, and one whose value is unknown is absent.
type element struct {
	name     string
	attrs    map[string]string
	children []*element
	line     int // in the file it was read from, if any
}

// newElement takes attributes as name, value, name, value.
func newElement(name string, attrs ...string) *element {
	e := &element{name: name, attrs: map[string]string{}}
	for pair := range slices.Chunk(attrs, 2) {
		e.set(pair[0], pair[1])
	}
	return e
}

func (e *element) set(name, value string) {
	if value == "" {
		delete(e.attrs, name)
		return
	}
	e.attrs[name] = value
}

func (e *element) number(name string, absent int) int {
	if n, err := strconv.Atoi(e.attrs[name]); err == nil {
		return n
	}
	return absent
}

func (e *element) add(child *element) *element {
	e.children = append(e.children, child)
	return child
}

// child returns the first child with one of the names, or nil.
func (e *element) child(names ...string) *element {
	for _, c := range e.children {
		if slices.Contains(names, c.name) {
			return c
		}
	}
	return nil
}

// all yields each descendant with the name, and its parent, in document order.
func (e *element) all(name string) iter.Seq2[*element, *element] {
	return func(yield func(found, parent *element) bool) { e.visit(name, yield) }
}

func (e *element) visit(name string, yield func(found, parent *element) bool) bool {
	for _, c := range e.children {
		if c.name == name && !yield(c, e) || !c.visit(name, yield) {
			return false
		}
	}
	return true
}

func (e *element) count(name string) int {
	n := 0
	for range e.all(name) {
		n++
	}
	return n
}

// remove drops the descendants that match, judging children before parents.
func (e *element) remove(match func(found, parent *element) bool) {
	e.children = slices.DeleteFunc(e.children, func(c *element) bool {
		c.remove(match)
		return match(c, e)
	})
}

func (e *element) clone() *element {
	c := &element{name: e.name, attrs: maps.Clone(e.attrs), line: e.line}
	for _, child := range e.children {
		c.add(child.clone())
	}
	return c
}

// leadingAttrs are written first, so that a line starts with what it is about.
var leadingAttrs = []string{"numaid", "busid", "class", "name", "dev", "target"}

func (e *element) write(b *bytes.Buffer, depth int) {
	indent := strings.Repeat("  ", depth)
	b.WriteString(indent + "<" + e.name)
	rest := slices.DeleteFunc(slices.Sorted(maps.Keys(e.attrs)), func(name string) bool {
		return slices.Contains(leadingAttrs, name)
	})
	for _, name := range slices.Concat(leadingAttrs, rest) {
		if value, ok := e.attrs[name]; ok {
			b.WriteString(" " + name + `="`)
			xml.Escape(b, []byte(value))
			b.WriteByte('"')
		}
	}
	if len(e.children) == 0 {
		b.WriteString("/>\n")
		return
	}
	b.WriteString(">\n")
	for _, c := range e.children {
		c.write(b, depth+1)
	}
	b.WriteString(indent + "</" + e.name + ">\n")
}

func flag(on bool) string {
	if on {
		return "1"
	}
	return "0"
}
