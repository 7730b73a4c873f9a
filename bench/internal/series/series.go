// Package series is the CSV file of times by size, which bench/peers writes and bench/plot draws.
package series

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A Case is what all the curves of a chart have in common.
type Case struct {
	Collective, Type string
	Memory           string // host or device
	Ranks            string // such as "2 processes"
	Transport        string
	Input            string // alone or rewritten
	Calls            string // blocking, queued or waited
	Limit            string // on the multiprocessors of a rank, if any
}

// Fields returns c's columns.
func (c Case) Fields() []string {
	return []string{c.Collective, c.Type, c.Memory, c.Ranks, c.Transport, c.Input, c.Calls, c.Limit}
}

// A Point is one library's figures at one size.
type Point struct {
	Case
	Placement, Library  string
	Bytes               float64
	Median, Least, Most float64 // microseconds
	BusBandwidth        float64 // GB/s, at the median
}

var header = strings.Fields("collective type memory ranks transport input calls limit placement library bytes median_us least_us most_us bus_gb_per_s")

// Write writes a header, and a line for each point.
func Write(w io.Writer, points []Point) error {
	lines := [][]string{header}
	for _, p := range points {
		line := append(p.Fields(), p.Placement, p.Library, strconv.FormatFloat(p.Bytes, 'f', 0, 64))
		for _, x := range []float64{p.Median, p.Least, p.Most, p.BusBandwidth} {
			line = append(line, strconv.FormatFloat(x, 'g', 5, 64))
		}
		lines = append(lines, line)
	}
	return csv.NewWriter(w).WriteAll(lines)
}

// Read returns what Write wrote. All its numbers are positive and finite.
func Read(r io.Reader) ([]Point, error) {
	reader := csv.NewReader(r)
	first, err := reader.Read()
	if err != nil || !slices.Equal(strings.Split(strings.TrimPrefix(strings.Join(first, ","), "\ufeff"), ","), header) {
		return nil, fmt.Errorf("line 1 is not the header that peers --csv writes: %s", strings.Join(header, ","))
	}
	var points []Point
	for {
		f, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return points, nil
		}
		if err != nil {
			return nil, err
		}
		p := Point{Case: Case{f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]}, Placement: f[8], Library: f[9]}
		for i, x := range []*float64{&p.Bytes, &p.Median, &p.Least, &p.Most, &p.BusBandwidth} {
			column := 10 + i
			if *x, err = strconv.ParseFloat(f[column], 64); err != nil || !(*x > 0) || math.IsInf(*x, 0) {
				line, _ := reader.FieldPos(column)
				return nil, fmt.Errorf("line %d: %s is %q: want a positive number", line, header[column], f[column])
			}
		}
		points = append(points, p)
	}
}
