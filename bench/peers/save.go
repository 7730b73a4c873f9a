package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"

	"github.com/goccl/goccl/bench/internal/series"
)

func saveJSON[T []*comparison | *report](path string, results T) error {
	if path == "" {
		return nil
	}
	text, err := json.Marshal(results)
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o666)
}

func (o *options) save(results []*comparison) error {
	if err := saveJSON(o.jsonPath, results); err != nil || o.csvPath == "" {
		return err
	}
	var points []series.Point
	for _, c := range results {
		points = append(points, c.points()...)
	}
	var text bytes.Buffer
	return cmp.Or(series.Write(&text, points), os.WriteFile(o.csvPath, text.Bytes(), 0o666))
}

// points leaves out the group case, which has no range of sizes.
func (c *comparison) points() (points []series.Point) {
	for _, r := range c.Rows {
		shared := series.Case{
			Collective: r.Collective, Type: c.Type, Memory: c.Memory, Ranks: c.ranks(), Transport: c.Transport,
			Input: input(c.Rewrite), Calls: c.calls(r.Waited),
		}
		if c.SMs > 0 {
			shared.Limit = fmt.Sprint(c.SMs, " multiprocessors")
		}
		for _, library := range c.Contenders {
			if samples := r.Samples[library.Name]; len(samples) > 0 && r.Collective != groupName {
				time := r.Medians[library.Name]
				points = append(points, series.Point{
					Case: shared, Placement: placement(r.InPlace), Library: library.Name, Bytes: float64(r.Bytes),
					Median: time, Least: slices.Min(samples), Most: slices.Max(samples),
					BusBandwidth: float64(r.Bytes) / time / 1e3 * operation(r.Collective).BusFactor(c.Ranks),
				})
			}
		}
	}
	return points
}
