package main

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/netlab"
	"github.com/goccl/goccl/internal/status"
)

func TestStatusNamesWhoIsBehind(t *testing.T) {
	s := onOneHost(t, 3, 3)
	ask := asking(s.ranks[0].pid())
	s.tell("sum 5, sum 5, barrier", 0, 1, 2)
	s.tell("sum 7", 0, 2)
	s.shows(ask, `^Job puppet, size 3$`, `^ rank 1: behind \(at call 3, while others have begun call 4\)$`,
		`^0 \S+ `+s.ranks[0].pid()+` - waiting 4 in AllReduce\(sum of 7 float32 in host memory\) for \S+s$`,
		`^1 \S+ `+s.ranks[1].pid()+` - behind 3 outside any call for \S+s$`,
		`^Last calls of rank 1\n 1-2 AllReduce\(sum of 5 .*\n 3 Barrier\n\nLast calls of ranks 0, 2\n.*\n.*\n 4 AllReduce`, `^exit 0`)

	// Asking has not disturbed the job.
	s.tell("sum 7", 1)
	s.tell("recv 2", 0)
	s.shows(ask, `^ every rank answers, and none is behind$`, `^0 .* waiting 4 in .*from rank 2 for`, `^2 .* idle 4 `)

	var answer struct{ Jobs []jobStatus }
	if err := json.Unmarshal([]byte(s.shows(asking("--json", s.ranks[1].pid()), `"state": "idle"`)), &answer); err != nil {
		t.Fatal(err)
	}
	counters := answer.Jobs[0].Communicators[0].Members[2].Counters
	if want := (status.CallCounter{Name: "AllReduce", Calls: 3, Bytes: 4 * 17}); counters.Calls[0] != want || counters.Links[0].Read == 0 {
		t.Errorf("got %+v, want %+v and a link", counters, want)
	}
}

func TestStatusOfAJobOfOne(t *testing.T) {
	s := onOneHost(t, 1, 1)
	s.tell("loop", 0)
	s.shows(asking(s.ranks[0].pid()), `none is behind`, `^0 .* running \d+ AllReduce`)
}

func TestStatusFindsTheRanksBelowALauncher(t *testing.T) {
	s := newStage(t, 1)
	launcher := exec.CommandContext(t.Context(), "goccl", "run", "-n", "3", "sh", "-c", "echo loop | puppet")
	launcher.Cancel = func() error { return launcher.Process.Signal(syscall.SIGTERM) }
	s.start(launcher)
	if out := s.shows(asking(s.ranks[0].pid()), `(^\d .* running .*\n){3}`); strings.Count(out, "Job ") != 1 {
		t.Error("the job is shown more than once")
	}
}

func TestStatusSaysWhoHasNotJoined(t *testing.T) {
	s := onOneHost(t, 2, 4, "GOCCL_SILENCE_TIMEOUT=4s")
	s.shows(asking(s.ranks[0].pid()), `^Job puppet, size 4$`, `^ rank 0: joining \(waiting for ranks 2-3 of 4\)$`)
}

// The process that status is pointed at is the frozen one, and is rank 0.
func TestStatusNamesFrozenAndClosedRanks(t *testing.T) {
	s := onOneHost(t, 3, 3)
	s.tell("barrier", 0, 1, 2)
	s.tell("close", 2)
	s.shows(asking(s.ranks[1].pid()), `^ rank 2: closed `)
	s.signal(0, syscall.SIGSTOP)
	s.shows(asking("--timeout=1s", s.ranks[0].pid()), `^ rank 0: frozen \(its process is stopped`,
		`^0 \S+ `+s.ranks[0].pid()+` - frozen`, `^1 .* idle 1 `)
}

func TestStatusFollowsAJobThroughShrink(t *testing.T) {
	s := onOneHost(t, 4, 4)
	ask := asking(s.ranks[3].pid())
	s.tell("barrier", 0, 1, 2, 3)
	s.shows(ask, `(^\d .* idle 1 .*\n){4}`)
	s.signal(0, syscall.SIGKILL)
	s.tell("sum 1", 1, 2, 3)
	s.tell("shrink", 1, 2)
	s.shows(ask, `^ rank 0: dead \(its process has ended\)$`, `^ ranks? .*3: failed \(goccl: rank 0: `,
		`^1 .* failed \d in Shrink for `, `^3 .* failed \d last called `)
	s.tell("shrink", 3)
	s.tell("sum 9", 1, 3)
	out := s.shows(ask, `^ rank 0: dropped \(Shrink has left it out; its process has ended\)$`, `^ rank 2: behind in communicator`,
		`^Communicator \S+, from Shrink, size 3$`, `^3 as 2 .* waiting 2 in AllReduce\(sum of 9 `, `^ 1 Shrink$`)
	if strings.Contains(out, "failed") {
		t.Error("the old communicator is still shown")
	}
}

func TestStatusShowsEachCommunicator(t *testing.T) {
	s := onOneHost(t, 4, 4)
	s.tell("split", 0, 1, 2, 3)
	s.tell("barrier", 0, 2, 3)
	s.shows(asking(s.ranks[0].pid()), `size 4\n rank 1: behind in communicator 1\.1 .*\n\n`,
		`^Communicator 0\.1, from Split, size 2\n\n.*\n0 .* idle 2 .*\n2 as 1 .* idle 2 `, `^3 as 1 .* waiting 2 in Barrier`)
}

func TestStatusWithTheID(t *testing.T) {
	files := map[string]string{"right": "", "wrong": "", "damaged": "goccl1-AAAA"}
	dir := t.TempDir()
	for name, text := range files {
		if text == "" {
			id, err := comm.NewID()
			raw, _ := id.MarshalText()
			if text = string(raw); err != nil {
				t.Fatal(err)
			}
		}
		files[name] = text
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text+"\r\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	s := onOneHost(t, 2, 2, "PUPPET_ID="+files["right"])
	s.shows(asking("--id-file", dir+"/right"), `^Job puppet, size 2$`, `none is behind`)
	s.shows(asking("--id-file", dir+"/wrong"), `no job on this host has that secret`, `^exit 1`)
	s.shows(asking("--id-file", dir+"/damaged"), `cut short or damaged`, `^exit 1`)
	if out := s.shows(asking("--id-file", files["right"]), `wants a file`); strings.Contains(out, files["right"]) {
		t.Error("the secret is in the error")
	}
}

func TestStatusAcrossHosts(t *testing.T) {
	log := filepath.Join(t.TempDir(), "%h.log")
	s := newStage(t, 2, "GOCCL_TOKEN=right", "MASTER_ADDR=host0", "MASTER_PORT=4000", "NCCL_DEBUG=INFO", "NCCL_DEBUG_FILE="+log)
	lab, err := netlab.New(t.Context(), 3)
	if errors.Is(err, netlab.ErrUnavailable) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	defer lab.Close()
	on := func(host int, script string) func() *exec.Cmd {
		return func() *exec.Cmd { return lab.Hosts[host].Command(t.Context(), "sh", "-c", script) }
	}
	s.shows(on(1, "goccl status"), `no job of yours is running on this host`, `^exit 1`)
	s.start(on(0, "exec puppet")())
	s.start(on(1, "exec puppet")())
	s.tell("barrier", 0)
	both := []string{`^0 host0 .* waiting 1 in Barrier`, `^1 host1 .* behind 0 `}
	s.shows(on(1, "goccl status"), both...)
	s.shows(on(1, "goccl __complete status ''"), `^\d+\tpuppet$`)
	s.shows(on(2, "goccl status"), `another network namespace`)

	logged := s.shows(on(2, "cat "+strings.Replace(log, "%h", "host1", 1)), `goccl status can reach this rank.* address=`)
	remote := " goccl status --address " + regexp.MustCompile(`address=(\S+)`).FindStringSubmatch(logged)[1]
	s.shows(on(2, "GOCCL_TOKEN=right"+remote), both...)
	s.shows(on(2, "GOCCL_TOKEN=wrong"+remote), `has another secret`, `^exit 1`)
	s.shows(on(2, "GOCCL_TOKEN=right goccl status --address host0:4000"), `no rank answers at host0:4000`, `^exit 1`)

	if _, err := lab.Switch.Run(t.Context(), "ip link set port0 down"); err != nil {
		t.Fatal(err)
	}
	s.shows(on(1, "goccl status --timeout 1s"), `^ rank 0: unreachable `, `^0 (10\.77\.0\.1|\[fd77::1\]):\d+ `, `^1 host1 `)
}

func TestStatusKeepsARanksTextInert(t *testing.T) {
	const text = "a\x1b[2J\nrank 9: dead"
	s := sample{Report: status.Report{
		Process:       status.Process{Host: text, Program: text},
		Communicators: []status.Member{{Communicator: text, Origin: text, Error: text, Last: []status.Run{{Call: text}}}},
	}}
	clean(&s.Report)
	var out strings.Builder
	new(lead).judge(1, nil, []sample{s}, []sample{s}).write(&out)
	if strings.Contains(out.String(), "\x1b") || strings.Contains(out.String(), "\nrank 9") || strings.Count(out.String(), "rank 9") < 5 {
		t.Errorf("got %q", out.String())
	}
}
