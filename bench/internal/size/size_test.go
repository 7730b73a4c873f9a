package size

import (
	"math"
	"slices"
	"testing"
)

func TestSet(t *testing.T) {
	for text, want := range map[string]Bytes{
		"0": 0, "8": 8, "8B": 8, "64k": 64 << 10, " 128M ": 128 << 20, "1.5G": 3 << 29, ".5K": 512, "16 MiB": 16 << 20, "2gb": 2 << 30,
	} {
		var got, again Bytes
		if err := got.Set(text); err != nil || got != want {
			t.Errorf("%q gave %d, %v; want %d", text, got, err, want)
		}
		if err := again.Set(got.String()); err != nil || again != want {
			t.Errorf("%d prints as %q, which gives %d, %v", got, got, again, err)
		}
	}
	for _, text := range []string{"", "M", "-1", "1X", "NaN", "inf", "1e3", "1,5M", "1MM", "99999999999999999999G"} {
		var got Bytes
		if err := got.Set(text); err == nil {
			t.Errorf("%q gave %d", text, got)
		}
	}
}

func TestSweep(t *testing.T) {
	for _, c := range []struct {
		first, last, step Bytes
		factor            int
		want              []Bytes // nil for an error
	}{
		{8, 100, 1, 2, []Bytes{8, 16, 32, 64}},
		{0, 20, 10, 1, []Bytes{0, 10, 20}},
		{0, 0, 0, 2, []Bytes{0}},
		{limit / 2, limit, 1, math.MaxInt32, []Bytes{limit / 2}},
		{9, 8, 1, 1, nil},
		{0, 8, 1, 2, nil},
		{1, 8, 0, 1, nil},
		{1, 1 << 30, 1, 1, nil},
	} {
		got, err := Sweep(c.first, c.last, c.step, c.factor)
		if !slices.Equal(got, c.want) || (err != nil) != (c.want == nil) {
			t.Errorf("%+v gave %v, %v", c, got, err)
		}
	}
}
