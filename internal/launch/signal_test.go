package launch

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A launcher is a process that runs a script as two ranks.
type launcher struct {
	*exec.Cmd
	t     *testing.T
	lines *bufio.Scanner
}

// startLauncher gives the launcher terminal, if not nil, as a shell would.
func startLauncher(t *testing.T, terminal *os.File, script string) launcher {
	t.Helper()
	r, w, err := os.Pipe()
	check(t, err)
	defer w.Close()
	check(t, r.SetReadDeadline(time.Now().Add(patience)))
	cmd := exec.CommandContext(t.Context(), os.Args[0], "launcher", script)
	cmd.Stdout = w
	if terminal != nil {
		cmd.Stdin = terminal
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	}
	// Under nohup or in the background these are ignored, and a child would
	// inherit that. It gets the default for a signal that is being caught.
	caught := make(chan os.Signal, 1)
	signal.Notify(caught, syscall.SIGINT, syscall.SIGHUP)
	t.Cleanup(func() {
		signal.Stop(caught)
		r.Close()
	})
	check(t, cmd.Start())
	return launcher{cmd, t, bufio.NewScanner(r)}
}

func (l launcher) read(n int) string {
	l.t.Helper()
	var text strings.Builder
	for range n {
		if !l.lines.Scan() {
			l.t.Fatalf("output ends after %q: %v", text.String(), l.lines.Err())
		}
		text.WriteString(l.lines.Text() + "\n")
	}
	return text.String()
}

func (l launcher) expect(want string) {
	l.t.Helper()
	if got := l.read(strings.Count(want, "\n")); got != want {
		l.t.Fatalf("output %q, want %q", got, want)
	}
}

func (l launcher) expectStatus(want int) {
	l.t.Helper()
	if err := l.Wait(); l.ProcessState.ExitCode() != want {
		l.t.Errorf("launcher ended with %v, want status %d", err, want)
	}
}

func TestSignalsReachEveryRank(t *testing.T) {
	t.Parallel()
	l := startLauncher(t, nil, `trap 'echo caught' USR1 HUP INT; echo ready; while :; do sleep 0.02; done`)
	l.expect("ready\nready\n")
	for _, sig := range []os.Signal{syscall.SIGUSR1, syscall.SIGHUP, syscall.SIGINT} {
		check(t, l.Process.Signal(sig))
		l.expect("caught\ncaught\n")
	}
	check(t, l.Process.Signal(syscall.SIGINT))
	l.expectStatus(128 + int(syscall.SIGKILL))
}

func TestSuspendAndResume(t *testing.T) {
	t.Parallel()
	l := startLauncher(t, nil, `echo $$; exec sleep 600`)
	pids := append(numbers(t, l.read(2), 2), l.Process.Pid)
	check(t, l.Process.Signal(syscall.SIGTSTP))
	awaitState(t, "T", pids...)
	check(t, l.Process.Signal(syscall.SIGCONT))
	awaitState(t, "RS", pids...)
	check(t, l.Process.Signal(syscall.SIGTERM))
	l.expectStatus(128 + int(syscall.SIGTERM))
}

func TestKilledLauncherLeavesNoOrphans(t *testing.T) {
	t.Parallel()
	// A forwarded signal shows that the launcher has finished starting its ranks.
	l := startLauncher(t, nil, `trap '' USR1; sleep 600 & trap 'echo caught' USR1; echo $$ $!; while :; do sleep 0.02; done`)
	pids := numbers(t, l.read(2), 4)
	check(t, l.Process.Signal(syscall.SIGUSR1))
	l.expect("caught\ncaught\n")
	awaitState(t, "RSD", pids...)
	check(t, l.Process.Kill())
	l.expectStatus(-1)
	awaitState(t, "ZX", pids...)
}

func TestRankZeroReadsTheTerminal(t *testing.T) {
	t.Parallel()
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skipf("no pseudo-terminals: %v", err)
	}
	defer keyboard.Close()
	check(t, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(keyboard.Fd()), unix.TIOCGPTN)
	check(t, err)
	terminal, err := os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	defer terminal.Close()

	l := startLauncher(t, terminal, `if [ -t 0 ]; then read line; echo $RANK $line; fi; exec sleep 600`)
	_, err = io.WriteString(keyboard, "typed\n")
	check(t, err)
	l.expect("0 typed\n")
	_, err = io.WriteString(keyboard, "\x03") // Ctrl-C
	check(t, err)
	l.expectStatus(128 + int(syscall.SIGINT))
}
