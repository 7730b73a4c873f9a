package main

import (
	"bytes"
	"cmp"
	"fmt"
	"image/color"
	"math"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/goccl/goccl/bench/internal/series"
	"github.com/goccl/goccl/bench/internal/size"
)

const (
	width, panelHeight = 11 * vg.Inch, 3.6 * vg.Inch
	heading            = 0.6 * vg.Inch
	gap                = 0.15 * vg.Inch
)

// Okabe and Ito's colours, which colour-blind readers can tell apart.
var (
	ownColors  = []color.RGBA{{0, 114, 178, 255}, {86, 180, 233, 255}}
	peerColors = []color.RGBA{{213, 94, 0, 255}, {230, 159, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255}, {0, 0, 0, 255}, {128, 128, 128, 255}}
)

func init() { plot.DefaultFont.Variant = "Sans" }

// chart draws the points of one case: a row for each placement, with time on the left and bus bandwidth on the right.
func (o options) chart(points []series.Point) ([]byte, error) {
	var panels [][]*plot.Plot
	for _, placed := range groupBy(points, func(p series.Point) string { return p.Placement }) {
		time, bandwidth := newPanel("Time, "+placed[0].Placement, "µs"), newPanel("Bus bandwidth, "+placed[0].Placement, "GB/s")
		time.Y.Scale, time.Y.Tick.Marker = plot.LogScale{}, plot.TickerFunc(timeTicks)
		for _, curve := range groupBy(placed, library) {
			slices.SortFunc(curve, func(a, b series.Point) int { return cmp.Compare(a.Bytes, b.Bytes) })
			if err := addCurve(time, bandwidth, curve, styleOf(curve[0].Library, points)); err != nil {
				return nil, err
			}
		}
		panels = append(panels, []*plot.Plot{time, bandwidth})
	}
	setRanges(panels, points)

	canvas, err := draw.NewFormattedCanvas(width, heading+vg.Length(len(panels))*panelHeight, o.format)
	if err != nil {
		return nil, err
	}
	page := draw.New(canvas)
	page.SetColor(color.White)
	page.Fill(page.Path())
	style := panels[0][0].Title.TextStyle
	style.Font = font.From(plot.DefaultFont, 14)
	page.FillText(style, vg.Point{X: width / 2, Y: page.Max.Y - gap}, title(points[0].Case))
	style.Font.Size = 10
	page.FillText(style, vg.Point{X: width / 2, Y: page.Max.Y - gap - 18}, o.note)
	tiles := draw.Tiles{Rows: len(panels), Cols: 2, PadTop: heading, PadBottom: gap, PadLeft: gap, PadRight: gap, PadX: 2 * gap, PadY: gap}
	for row, places := range plot.Align(panels, tiles, page) {
		for column, place := range places {
			panels[row][column].Draw(place)
		}
	}
	var image bytes.Buffer
	_, err = canvas.WriteTo(&image)
	return image.Bytes(), err
}

func library(p series.Point) string { return p.Library }

func title(c series.Case) string {
	where := "host memory"
	if c.Memory == "device" {
		where = "sharing one GPU"
	}
	parts := []string{c.Collective + " of " + c.Type, c.Ranks, where, c.Transport, c.Calls}
	if c.Limit != "" {
		parts = append(parts, c.Limit+" each")
	}
	if c.Input == "rewritten" {
		parts = append(parts, "input rewritten")
	}
	return strings.Join(parts, ", ")
}

func newPanel(title, unit string) *plot.Plot {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = title, "bytes", unit
	p.X.Scale, p.X.Tick.Marker = plot.LogScale{}, plot.TickerFunc(sizeTicks)
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.ThumbnailWidth, p.Legend.TextStyle.Font.Size = true, true, 6, 28, 10
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 225}, color.Gray{Y: 225}
	p.Add(grid)
	return p
}

type style struct {
	line  draw.LineStyle
	glyph draw.GlyphStyle
}

// styleOf makes goccl's curves blue and solid, and the peers' dashed. A library looks the same in all of a chart's panels.
func styleOf(name string, points []series.Point) style {
	own := func(name string) bool { return strings.HasPrefix(name, "goccl") }
	kin := slices.DeleteFunc(groupBy(points, library), func(curve []series.Point) bool { return own(curve[0].Library) != own(name) })
	i := slices.IndexFunc(kin, func(curve []series.Point) bool { return curve[0].Library == name })
	if own(name) {
		c := ownColors[i%len(ownColors)]
		return style{draw.LineStyle{Color: c, Width: 2}, draw.GlyphStyle{Color: c, Radius: 2.5, Shape: draw.CircleGlyph{}}}
	}
	c := peerColors[i%len(peerColors)]
	return style{draw.LineStyle{Color: c, Width: 1.5, Dashes: []vg.Length{4, 2}}, draw.GlyphStyle{Color: c, Radius: 2.5, Shape: plotutil.Shape(i)}}
}

func addCurve(time, bandwidth *plot.Plot, curve []series.Point, s style) error {
	var times, rates plotter.XYs
	for _, p := range curve {
		times, rates = append(times, plotter.XY{X: p.Bytes, Y: p.Median}), append(rates, plotter.XY{X: p.Bytes, Y: p.BusBandwidth})
	}
	for panel, values := range map[*plot.Plot]plotter.XYs{time: times, bandwidth: rates} {
		line, marks, err := plotter.NewLinePoints(values)
		if err != nil {
			return fmt.Errorf("%s: %w", curve[0].Library, err)
		}
		line.LineStyle, marks.GlyphStyle = s.line, s.glyph
		panel.Add(line, marks)
		panel.Legend.Add(curve[0].Library, line, marks)
	}
	return nil
}

// setRanges gives all rows the same axes, with room around even a single point.
func setRanges(panels [][]*plot.Plot, points []series.Point) {
	first, last, quickest, slowest, widest := math.Inf(1), 0.0, math.Inf(1), 0.0, 0.0
	for _, p := range points {
		first, last, widest = min(first, p.Bytes), max(last, p.Bytes), max(widest, p.BusBandwidth)
		quickest, slowest = min(quickest, p.Median), max(slowest, p.Median)
	}
	for _, row := range panels {
		time, bandwidth := row[0], row[1]
		time.X.Min, time.X.Max, time.Y.Min, time.Y.Max = first/1.2, last*1.2, quickest/1.5, slowest*1.5
		bandwidth.X.Min, bandwidth.X.Max, bandwidth.Y.Min, bandwidth.Y.Max = time.X.Min, time.X.Max, 0, widest*1.05
	}
}

// sizeTicks marks powers of two, and labels about eight.
func sizeTicks(from, to float64) (ticks []plot.Tick) {
	first, last := max(int(math.Ceil(math.Log2(from))), 0), min(int(math.Log2(to)), 62)
	for power := first; power <= last; power++ {
		tick := plot.Tick{Value: math.Ldexp(1, power)}
		if (last-power)%((last-first)/10+1) == 0 {
			tick.Label = size.Bytes(1 << power).String()
		}
		ticks = append(ticks, tick)
	}
	return ticks
}

// timeTicks labels powers of ten and, over a short range, their doubles and fivefolds.
func timeTicks(from, to float64) []plot.Tick {
	ticks := plot.LogTicks{}.Ticks(from, to)
	for i, tick := range ticks {
		value, _ := strconv.ParseFloat(strconv.FormatFloat(tick.Value, 'e', 0, 64), 64) // without the error of rounding
		if digit := strconv.FormatFloat(value, 'e', 0, 64)[0]; tick.Label != "" || to/from < 300 && (digit == '2' || digit == '5') {
			ticks[i].Label = strconv.FormatFloat(value, 'f', -1, 64)
		}
	}
	return ticks
}
