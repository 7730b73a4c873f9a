package main

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goccl/goccl/bench/internal/size"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

func TestGrowthVerdict(t *testing.T) {
	if got := mustParse(t, "--growth").sizes; !slices.Equal(got, []size.Bytes{256 << 20, 512 << 20, 1 << 30, 2 << 30, 2560 << 20}) {
		t.Errorf("sizes %v", got)
	}
	steps := []step{floats("allreduce", 1024, "ob"), floats("allreduce", 4096, "ob")}
	var out strings.Builder
	err := writeGrowth(&out, "title", steps, []curve{{"linear", []float64{10, 42}}, {"flat", []float64{5, 5}}, {"steep", []float64{10, 48}}})
	if err == nil || err.Error() != "title: at 4K, steep has grown 1.20 times as much as the data" || !strings.Contains(out.String(), "5.00 (0.25)") {
		t.Errorf("%v\n%s", err, &out)
	}
}

// On a loaded machine the times may fail the check, so only memory is looked at.
func TestGrowthSeesTheBuffers(t *testing.T) {
	for name, args := range map[string]string{"host": "", "device": "--gpu"} {
		t.Run(name, func(t *testing.T) {
			if name == "device" {
				cudatest.Require(t)
			}
			var stdout, stderr strings.Builder
			run(strings.Fields("--growth -b 1K -e 16M -f 65536 --rounds 1 --batches 1 --effort 0.001 --stall 1m "+args), &stdout, &stderr)
			var peaks []float64
			for _, last := range regexp.MustCompile(`(?m)([\d.]+) \([\d.]+\)$`).FindAllStringSubmatch(stdout.String(), 2) {
				peak, _ := strconv.ParseFloat(last[1], 64)
				peaks = append(peaks, peak)
			}
			// The buffers of one rank are 32 MiB.
			if len(peaks) != 2 || peaks[1] < peaks[0]+24 || strings.Contains(stderr.String(), "MiB has grown") {
				t.Errorf("%s%s", &stdout, &stderr)
			}
		})
	}
}
