package topotest

import (
	"embed"
	"os"
	"path/filepath"
	"testing"
)

// The project's own machines.
const (
	Mesh     = "mesh8-2nic.xml"       // 8 GPUs in a sparse NVLink mesh, with NICs beside GPUs 2 and 6
	Switched = "nvswitch16-8nic.xml"  // 16 GPUs on NVSwitch, with 8 NICs
	SlowSlot = "a100x8-1nic-gen3.xml" // 8 GPUs on NVSwitch that share one NIC over PCIe Gen3
)

//go:embed testdata
var fixtures embed.FS

// Fixture returns the path of a copy of one of the project's own machines. It
// works where a test binary runs without its sources.
func Fixture(t testing.TB, name string) string {
	t.Helper()
	data, err := fixtures.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return File(t, string(data))
}

// File returns the path of a new file that holds xml.
func File(t testing.TB, xml string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "topo.xml")
	if err := os.WriteFile(path, []byte(xml), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}
