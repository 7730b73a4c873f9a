package main

import (
	"errors"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goccl/goccl/internal/netlab"
)

func TestMeasuresAcrossNamespaces(t *testing.T) {
	perf := filepath.Join(t.TempDir(), "perf")
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-o", perf, "../allreduce_perf").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	var out strings.Builder
	err := run(t.Context(), []string{"--hosts=2", "--types=float", "--size=2M", "--iters=2", perf}, &out)
	if errors.Is(err, netlab.ErrUnavailable) {
		t.Skip(err)
	}
	// Two hosts each send the buffer once, which checks the count of calls.
	row := regexp.MustCompile(`\| 2 \| 2 \| float \| \w+ \| [\d.]+ / [\d.]+ \| 1\.0\d\d \|`)
	if err != nil || !row.MatchString(out.String()) {
		t.Errorf("%v\n%s", err, &out)
	}
}
