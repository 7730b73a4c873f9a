package main

import (
	"bytes"
	"encoding/xml"
	"errors"
	"image/color"
	"image/png"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/bench/internal/series"
)

// saved writes a file with two cases, of which the second has a single point.
func saved(t *testing.T, rival string) string {
	t.Helper()
	c := series.Case{Collective: "allreduce", Type: "float32", Memory: "device", Ranks: "2 threads", Transport: "p2p", Input: "alone", Calls: "queued"}
	var points []series.Point
	add := func(placement, library string, bytes, time float64) {
		points = append(points, series.Point{Case: c, Placement: placement, Library: library, Bytes: bytes, Median: time, Least: time, Most: time, BusBandwidth: bytes / time / 1e3})
	}
	for _, placement := range []string{"out of place", "in place"} {
		for bytes := 1024.0; bytes <= 1<<28; bytes *= 8 {
			add(placement, "goccl", bytes, 5+bytes/7e5)
			add(placement, rival, bytes, 11+bytes/3e5)
		}
	}
	c.Ranks = "../4 threads"
	add("in place", "goccl", 1000, 0.3)
	var text bytes.Buffer
	path := filepath.Join(t.TempDir(), "gpu.csv")
	if err := errors.Join(series.Write(&text, points), os.WriteFile(path, text.Bytes(), 0o600)); err != nil {
		t.Fatal(err)
	}
	return path
}

func drawn(t *testing.T, format, rival string) []byte {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "charts")
	var stdout, stderr strings.Builder
	status := run([]string{"-o", dir, "--format", format, "--note", "H100", saved(t, rival)}, &stdout, &stderr)
	want := []string{filepath.Join(dir, "gpu-2-threads."+format), filepath.Join(dir, "gpu--4-threads."+format)}
	image, err := os.ReadFile(want[0])
	if status != 0 || err != nil || !slices.Equal(strings.Fields(stdout.String()), want) {
		t.Fatalf("status %d, %v\n%s%s", status, err, &stdout, &stderr)
	}
	return image
}

func TestLabelsAreText(t *testing.T) {
	const rival = `<b>&"rival`
	var svg struct {
		Texts []string `xml:"g>text"`
	}
	if err := xml.Unmarshal(drawn(t, "svg", rival), &svg); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"allreduce of float32, 2 threads, sharing one GPU, p2p, queued", "H100", rival, "Time, in place", "Bus bandwidth, out of place", "256M", "100"} {
		if !slices.Contains(svg.Texts, want) {
			t.Errorf("no %q in %q", want, svg.Texts)
		}
	}
}

// At the largest size goccl is below its rival on the left, and above it on the right.
func TestCurvesAreInOrder(t *testing.T) {
	image, err := png.Decode(bytes.NewReader(drawn(t, "png", "rival")))
	if err != nil {
		t.Fatal(err)
	}
	size := image.Bounds().Size()
	top := func(right int, c color.RGBA) int {
		for y := range size.Y {
			for x := right - size.X/8; x < right; x++ {
				if color.RGBAModel.Convert(image.At(x, y)) == c {
					return y
				}
			}
		}
		t.Fatalf("no %v left of %d", c, right)
		return 0
	}
	if top(size.X/2, ownColors[0]) <= top(size.X/2, peerColors[0]) || top(size.X, ownColors[0]) >= top(size.X, peerColors[0]) {
		t.Error("the curves are the wrong way round")
	}
}

func TestBadArguments(t *testing.T) {
	for args, cause := range map[string]string{"": "name a file", "--format gif x": "png or svg", "absent.csv": "no such file", os.DevNull: "header"} {
		var stderr strings.Builder
		if status := run(strings.Fields(args), io.Discard, &stderr); status == 0 || !strings.Contains(stderr.String(), cause) {
			t.Errorf("%s: status %d, %q; want %q", args, status, &stderr, cause)
		}
	}
}
