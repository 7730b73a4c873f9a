package topo_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

const (
	sixteenGPUs = "topotest/testdata/nvswitch16-8nic.xml"
	slowSlot    = "topotest/testdata/a100x8-1nic-gen3.xml"
)

func readText(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// summary lists everything that a machine's graph holds.
func summary(m *topo.Machine) string {
	var b strings.Builder
	for _, n := range m.NUMANodes {
		fmt.Fprintln(&b, n, n.CPUs, n.Vendor)
	}
	for _, g := range m.GPUs {
		fmt.Fprintln(&b, g, g.BusID, g.UUID, g.SM, g.GDR, g.P2P, g.NUMA())
	}
	for _, n := range m.NICs {
		fmt.Fprintln(&b, n, n.BusID, n.Port, n.RDMA, n.GDR, n.NUMA())
	}
	for _, l := range m.Links {
		fmt.Fprintln(&b, l)
	}
	return b.String()
}

func checkRoundTrip(t testing.TB, m *topo.Machine) {
	t.Helper()
	again := topotest.Parse(t, string(m.XML()), topo.Options{})
	if summary(again) != summary(m) || !bytes.Equal(again.XML(), m.XML()) {
		t.Fatalf("the dump\n%s\nof\n%s\nreads as\n%s", m.XML(), summary(m), summary(again))
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func prints[T any](t *testing.T, what string, got T, want string) {
	t.Helper()
	equal(t, what, fmt.Sprint(got), want)
}

func hasNote(t *testing.T, m *topo.Machine, want string) {
	t.Helper()
	if !strings.Contains(strings.Join(m.Notes, "\n"), want) {
		t.Errorf("no note with %q in %q", want, m.Notes)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	clean := readText(t, slowSlot)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(`<?xml version="1.0" encoding="UTF-16"?>` + clean)
	if err != nil {
		t.Fatal(err)
	}
	want := summary(topotest.Parse(t, clean, topo.Options{}))
	for name, text := range map[string]string{
		"CRLF":          strings.ReplaceAll(clean, "\n", "\r\n"),
		"BOM":           "\ufeff" + clean,
		"UTF-16":        utf16,
		"Latin-1":       "<?xml version='1.0' encoding='ISO-8859-1'?><!-- caf\xe9 -->" + clean,
		"blank lines":   "\n\n<?xml version=\"1.0\"?>\n" + clean + "\n\n",
		"single quotes": strings.ReplaceAll(clean, `"`, "'"),
		"comments":      strings.ReplaceAll(clean, "<gpu ", "<!-- ---- <gpu dev='9'/>\n ---- --><gpu "),
		"spaces":        strings.ReplaceAll(clean, `="`, ` = " `),
		"old speeds":    strings.ReplaceAll(clean, "8.0 GT/s PCIe", "8 GT/s"),
		"NVML bus ids":  strings.NewReplacer(`"0000:b`, `"00000000:B`, `"0000:1`, `"1`).Replace(clean),
		"newer NCCL":    strings.ReplaceAll(clean, "<nic>", `<nic rail="0"><gin name="x"><net/></gin>`),
	} {
		t.Run(name, func(t *testing.T) { equal(t, "machine", summary(topotest.Parse(t, text, topo.Options{})), want) })
	}
}

func inCPU(body string) string {
	return "<system version=\"1\">\n<cpu numaid=\"0\">\n" + body + "\n</cpu></system>"
}

func repeat(n int, format string) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, format, i)
	}
	return b.String()
}

var brokenFiles = []struct {
	text string
	line int
	want string
}{
	{"", 1, "no <system>"},
	{"<system/>", 1, "no <cpu>"},
	{"\n<graphs/>", 2, "root element is <graphs>"},
	{`<system version="3"/>`, 1, `version="3"`},
	{"<system>\n<cpu numaid='0'>\n", 3, "unexpected EOF"},
	{inCPU("") + "\n<system/>", 5, "one host"},
	{inCPU("</cpu><cpu numaid='1' host_hash='1'></cpu><cpu numaid='1' host_hash='2'>"), 3, "one host"},
	{inCPU("<pci busid='0000:01:00.0'>"), 4, "closed by </cpu>"},
	{inCPU("<!-- one\r\ntwo -->\r\n<pci/>"), 5, "has no busid"},
	{inCPU("<pci busid=0000:01:00.0/>"), 3, "unquoted"},
	{inCPU("<pci busid='0000:01'/>"), 3, "PCI address"},
	{inCPU("<pci busid='01:00.0' link_width='16' link_width='8'/>"), 3, "twice"},
	{inCPU("<pci busid='01:00.0' link_speed='16,0 GT/s'/>"), 3, "16.0 GT/s"},
	{inCPU("<pci busid='01:00.0' link_width='x16'/>"), 3, "lanes"},
	{inCPU("<pci busid='01:00.0' class='gpu'/>"), 3, "hexadecimal"},
	{inCPU("<pci busid='01:00.0'/>\n<pci busid='0000:01:00.0'/>"), 4, "already on line 3"},
	{inCPU("<pci busid='01:00.0'><gpu dev='0'/></pci>\n<pci busid='02:00.0'><gpu dev='0'/></pci>"), 4, "GPU dev 0"},
	{inCPU("<pci busid='01:00.0'><gpu><nvlink count='-1'/></gpu></pci>"), 3, "whole number"},
	{inCPU("<gpu/>"), 3, "<gpu> cannot be inside <cpu>"},
	{inCPU("\n\npci busid='01:00.0'/>"), 5, "stray text"},
	{inCPU("<nic><net name='a&#10;b'/></nic>"), 3, "control"},
	{inCPU("<nic><net speed='100G'/></nic>"), 3, `speed="100G"`},
	{"<system><cpu numaid='0' affinity='0-15'/></system>", 1, "CPU mask"},
}

func checkRefused(t *testing.T, text string, line int, want string) {
	t.Helper()
	_, err := topo.Parse("bad.xml", []byte(text), topo.Options{})
	fileErr, ok := errors.AsType[*topo.FileError](err)
	if !ok || fileErr.Line != line || !strings.Contains(err.Error(), "bad.xml") || !strings.Contains(err.Error(), want) {
		t.Errorf("%.100q: got %v, want line %d and %q", text, err, line, want)
	}
}

func TestBrokenFilesNameTheLine(t *testing.T) {
	for _, c := range brokenFiles {
		checkRefused(t, c.text, c.line, c.want)
	}
}

func TestLimits(t *testing.T) {
	checkRefused(t, inCPU(strings.Repeat(" ", topo.MaxFileBytes)), 0, "limit of 4 MiB")
	checkRefused(t, inCPU(repeat(100, "<pci busid='%04x:00:00.0'>")), 3, "deeper than the limit")
	checkRefused(t, inCPU(strings.Repeat("<x>", 100)), 3, "deeper than the limit")
	checkRefused(t, inCPU(strings.Repeat("<nic/>", topo.MaxElements)), 3, "more elements")
	checkRefused(t, inCPU(repeat(topo.MaxGPUs+1, "<pci busid='%04x:00:00.0' class='0x03'/>")), 3, "more <gpu>")
	checkRefused(t, inCPU(repeat(topo.MaxNICs+1, "<nic><net name='eth%d'/></nic>")), 3, "more <net>")
	checkRefused(t, inCPU(repeat(topo.MaxNUMANodes, "</cpu><cpu numaid='%d'>")), 3, "more <cpu>")
	most := topotest.Parse(t, inCPU(repeat(topo.MaxGPUs, "<pci busid='%04x:00:00.0' class='0x03'/>")), topo.Options{})
	equal(t, "GPUs", len(most.GPUs), topo.MaxGPUs)
}

func TestMissingFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "absent.xml")
	_, loadErr := topo.Load(path, topo.Options{})
	_, detectErr := topo.Detect(topo.Options{File: path})
	for _, err := range []error{loadErr, detectErr} {
		if !errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), path) {
			t.Errorf("got %v", err)
		}
	}
}

func TestNamesStayText(t *testing.T) {
	m := topotest.Parse(t, inCPU(`<nic><net name="a&quot;/&gt;&lt;gpu &amp;"/></nic>`), topo.Options{})
	equal(t, "name", m.NICs[0].Name, `a"/><gpu &`)
	checkRoundTrip(t, m)
}

const partialFile = `<system version="1"><cpu numaid="0">
<pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s" link_width="16">
  <pci busid="0002:00:00.0" class="0x030200" link_speed="16 GT/s" link_width="16"/>
  <pci busid="0001:00:00.0" class="0x030200" link_speed="16 GT/s" link_width="0"/>
  <pci busid="0101:00:00.0" class="0x020700" link_speed="16 GT/s" link_width="16"/>
  <pci busid="0003:00:00.0" class="0x030000" vendor="0x1a03"/>
</pci></cpu></system>`

func TestPartialFileAlone(t *testing.T) {
	m := topotest.Parse(t, partialFile, topo.Options{})
	prints(t, "GPUs", m.GPUs, "[GPU 0 GPU 1]")
	equal(t, "GPU 0", m.GPUs[0].BusID, "0001:00:00.0")
	equal(t, "line", m.NICs[0].Uplink.String(), "nic0 (200 Gb/s line (assumed), 25 GB/s)")
	equal(t, "path", m.NICPath(m.GPUs[0], m.NICs[0]).Type, topo.PIX)
	for _, want := range []string{"lists no GPUs", "lists no network ports", "no NVLinks", "unknown width"} {
		hasNote(t, m, want)
		hasNote(t, topotest.Parse(t, string(m.XML()), topo.Options{}), want)
	}
	checkRoundTrip(t, topotest.Restrict(t, m, 1))
	checkRoundTrip(t, topotest.Restrict(t, m))

	boards := topotest.Parse(t, inCPU(repeat(8, "<pci busid='%04x:00:00.0' class='0x030200' device='0x2330'/>")), topo.Options{})
	hasNote(t, boards, "NVSwitch is assumed")
	hasNote(t, boards, "lists no NIC")
	prints(t, "H100 links", boards.GPUPath(boards.GPUs[0], boards.GPUs[7]).Bottleneck.Spec(), "NVLink x18, 370.8 GB/s")
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{readText(f, slowSlot), partialFile, oddMachine, "\ufeff" + inCPU("<pci busid='01:00.0'/>")} {
		f.Add([]byte(seed))
	}
	for _, c := range brokenFiles {
		f.Add([]byte(c.text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := topo.Parse("fuzz.xml", data, topo.Options{})
		if err != nil {
			if _, ok := errors.AsType[*topo.FileError](err); !ok {
				t.Fatalf("%v is no FileError", err)
			}
			return
		}
		checkRoundTrip(t, m)
		checkPaths(t, m)
		checkPaths(t, topo.Fuse(m, m))
	})
}
