// Command plot draws the CSV files of bench/peers: time and bus bandwidth by size, with the peers.
// It is a program of its own, so that the benchmarks carry no fonts. See docs/benchmarks.md.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/goccl/goccl/bench/internal/series"
)

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

type options struct{ dir, format, note string }

func run(args []string, stdout, stderr io.Writer) int {
	var o options
	flags := pflag.NewFlagSet("plot", pflag.ContinueOnError)
	flags.Usage = func() { fmt.Fprintf(stdout, "Usage: plot [flags] FILE.csv...\n\n%s", flags.FlagUsages()) }
	flags.StringVarP(&o.dir, "output", "o", ".", "directory for the charts")
	flags.StringVar(&o.format, "format", "png", "png or svg")
	flags.StringVar(&o.note, "note", "", "a line below each title, such as the hardware")
	err := flags.Parse(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		return 0
	case err == nil && flags.NArg() == 0:
		err = errors.New("name a file that peers --csv wrote")
	case err == nil && o.format != "png" && o.format != "svg":
		err = fmt.Errorf("--format is %q: want png or svg", o.format)
	}
	if err != nil {
		fmt.Fprintf(stderr, "plot: %v\nRun with -h for the flags.\n", err)
		return 2
	}
	for _, path := range flags.Args() {
		if err := o.drawFile(path, stdout); err != nil {
			fmt.Fprintf(stderr, "plot: %s: %v\n", path, err)
			return 1
		}
	}
	return 0
}

// drawFile draws a chart for each case, and prints their paths.
func (o options) drawFile(path string, stdout io.Writer) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	points, err := series.Read(file)
	if err != nil {
		return err
	}
	if len(points) == 0 {
		return errors.New("it has no results")
	}
	if err := os.MkdirAll(o.dir, 0o777); err != nil {
		return err
	}
	cases := groupBy(points, func(p series.Point) series.Case { return p.Case })
	for _, points := range cases {
		image, err := o.chart(points)
		if err != nil {
			return err
		}
		stem := strings.TrimSuffix(filepath.Base(path), filepath.Ext(path))
		name := filepath.Join(o.dir, stem+distinction(points[0].Case, cases)+"."+o.format)
		if err := os.WriteFile(name, image, 0o666); err != nil {
			return err
		}
		fmt.Fprintln(stdout, name)
	}
	return nil
}

var notInNames = regexp.MustCompile(`[^a-zA-Z0-9]+`)

// distinction returns the part of a file name that tells c from the other cases.
func distinction(c series.Case, cases [][]series.Point) (name string) {
	for i, field := range c.Fields() {
		if slices.ContainsFunc(cases, func(other []series.Point) bool { return other[0].Fields()[i] != field }) {
			name += "-" + notInNames.ReplaceAllString(field, "-")
		}
	}
	return name
}

// groupBy returns the groups in the order of their first points.
func groupBy[K comparable](points []series.Point, key func(series.Point) K) (groups [][]series.Point) {
	index := map[K]int{}
	for _, p := range points {
		if _, known := index[key(p)]; !known {
			index[key(p)], groups = len(groups), append(groups, nil)
		}
		groups[index[key(p)]] = append(groups[index[key(p)]], p)
	}
	return groups
}
