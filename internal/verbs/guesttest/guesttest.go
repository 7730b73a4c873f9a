// Package guesttest lets tests use, and sabotage, the Soft-RoCE devices of the guest
// that .ci/rdma-guest boots. Anywhere else they skip, and touch no network.
package guesttest

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goccl/goccl/topo"
)

// Require skips a test outside the guest.
func Require(t testing.TB) {
	t.Helper()
	if os.Getenv("GOCCL_TEST_GUEST") != "1" {
		t.Skip("needs the Soft-RoCE guest: run .ci/rdma")
	}
}

// Shell runs a script in the guest, and undo when the test ends.
func Shell(t testing.TB, script, undo string) {
	t.Helper()
	Require(t)
	run := func(script string) {
		if output, err := exec.Command("bash", "-ec", script).CombinedOutput(); err != nil {
			t.Errorf("%s: %v\n%s", script, err, output)
		}
	}
	t.Cleanup(func() { run(undo) })
	run(script)
}

// Unplug takes the port of device rxeN down until the test ends.
func Unplug(t testing.TB, n int) {
	t.Helper()
	t.Cleanup(func() {
		for range 100 {
			if state, _ := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/rxe%d/ports/1/state", n)); strings.Contains(string(state), "ACTIVE") {
				return
			}
			time.Sleep(50 * time.Millisecond)
		}
		t.Errorf("rxe%d has not come back", n)
	})
	Shell(t, fmt.Sprintf("ip link set nic%d down", n), fmt.Sprintf("ip link set nic%d up", n))
}

// Mute has the switch drop all traffic of device rxeN until the test ends. Its port stays up.
func Mute(t testing.TB, n int) {
	t.Helper()
	Shell(t, fmt.Sprintf("ip link set port%d nomaster", n), fmt.Sprintf("ip link set port%d master switch; ip neigh flush all", n))
}

// Hardware describes the emulator's first GPU, with these devices on its PCIe switch.
func Hardware(devices ...string) string {
	const link = `link_speed="16.0 GT/s PCIe" link_width="16"`
	xml := `<system version="1"><cpu numaid="0" arch="x86_64" vendor="GenuineIntel"><pci busid="eeee:00:00.0" class="0x060400" ` + link + `>` +
		`<pci busid="eeee:01:00.0" class="0x030200" ` + link + `><gpu dev="0" sm="90" gdr="1"/></pci>`
	for i, name := range devices {
		xml += fmt.Sprintf(`<pci busid="eeee:%02x:00.0" class="0x020700" %s><nic><net name=%q dev="%d" speed="200000" port="1" gdr="1"/></nic></pci>`,
			0x10+i, link, name, i)
	}
	return xml + `</pci></cpu></system>`
}

// Machine is Hardware, parsed.
func Machine(t testing.TB, opts topo.Options, devices ...string) *topo.Machine {
	t.Helper()
	m, err := topo.Parse("the guest", []byte(Hardware(devices...)), opts)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// Log collects what any goroutine writes.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Lines returns the lines that hold text.
func (l *Log) Lines(text string) (lines []string) {
	for line := range strings.Lines(l.String()) {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

// Once fails the test unless exactly one line holds text, and it holds the rest too.
func (l *Log) Once(t testing.TB, text string, rest ...string) {
	t.Helper()
	lines := l.Lines(text)
	ok := len(lines) == 1
	for _, more := range rest {
		ok = ok && strings.Contains(lines[0], more)
	}
	if !ok {
		t.Errorf("want one line with %q and %q, got:\n%s", text, rest, l)
	}
}
