package series

import (
	"slices"
	"strings"
	"testing"
)

func TestRoundTripAndDamage(t *testing.T) {
	points := []Point{{Case{"allreduce", "float32", "host", "2 processes", "shm", "alone", "blocking", ""}, "in place", `a,"b"`, 2684354564, 1.5, 1.25, 3e6, 0.125}}
	var out strings.Builder
	if err := Write(&out, points); err != nil {
		t.Fatal(err)
	}
	text := out.String()
	for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
		if got, err := Read(strings.NewReader(saved)); err != nil || !slices.Equal(got, points) {
			t.Errorf("%q: %v, %v", saved, got, err)
		}
	}
	for damaged, cause := range map[string]string{
		"":                                       "header",
		`[{"memory":"host"}]`:                    "header",
		text + "a,b\n":                           "line 3: wrong number of fields",
		strings.Replace(text, "1.25", "NaN", 1):  `line 2: least_us is "NaN"`,
		strings.Replace(text, "0.125", "-1", 1):  "bus_gb_per_s",
		strings.Replace(text, "3e+06", "Inf", 1): "most_us",
	} {
		if _, err := Read(strings.NewReader(damaged)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q: %v, want %s", damaged, err, cause)
		}
	}
}
