package comm_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/goccl/goccl/comm"
)

// freeRendezvous returns the variables of a job on loopback.
func freeRendezvous(t *testing.T, size int) string {
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	return fmt.Sprintf("MASTER_ADDR=127.0.0.1 MASTER_PORT=%d WORLD_SIZE=%d HOME=%s ", l.Addr().(*net.TCPAddr).Port, size, t.TempDir())
}

// startHere is lab.start on this host, as another user if one is given.
func startHere(t *testing.T, user *syscall.Credential, env string, argv ...string) *process {
	t.Helper()
	p := &process{cmd: exec.CommandContext(t.Context(), argv[0], argv[1:]...), t: t}
	p.cmd.Env = append(os.Environ(), strings.Fields("GORACE=atexit_sleep_ms=0 GOCCL_TOKEN= "+env)...)
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.Dir, p.cmd.SysProcAttr = p, p, "/", &syscall.SysProcAttr{Credential: user}
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.cmd.Wait() }) // the test's context has killed it
	return p
}

func startRankHere(t *testing.T, program, env string, rank int) *process {
	return startHere(t, nil, fmt.Sprint(env, " RANK=", rank), launched(t, program)...)
}

func TestAbsentRankIsNamedInEveryProcess(t *testing.T) {
	env := freeRendezvous(t, 4) + "NCCL_DEBUG=INFO"
	others := []*process{startRankHere(t, "sum", env, 0), startRankHere(t, "sum", env, 1)}
	for entry := range strings.FieldsSeq(env + " RANK=3 GOCCL_TOKEN= NCCL_DEBUG=") {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		_, err := comm.Init(ctx)
		ended <- err
	}()
	for _, p := range others {
		p.awaitOutput(`absent="rank 2 of 4"`)
	}
	cancel()
	err := <-ended
	if err := errors.Join(is(err, context.Canceled), says(err, "gave up waiting for rank 2 of 4")); err != nil {
		t.Error(err)
	}
	for _, p := range others {
		p.ends(false, "rank 3 gave up waiting for rank 2 of 4", context.Canceled.Error())
	}
}

func awaitRunning(ranks ...*process) {
	for _, p := range ranks {
		p.awaitOutput("running")
	}
}

// wantUndisturbed checks that the first thing to fail a running job is its last rank's death.
func wantUndisturbed(t *testing.T, ranks []*process, kill func()) {
	t.Helper()
	for _, p := range ranks {
		if strings.Contains(p.String(), "goccl: ") {
			t.Fatalf("the job has failed:\n%s", p)
		}
	}
	kill()
	ranks[0].ends(false, fmt.Sprint("blames rank ", len(ranks)-1))
}

func TestLateClaimToARankIsRefused(t *testing.T) {
	t.Parallel()
	t.Run("on its host", func(t *testing.T) {
		env := freeRendezvous(t, 2)
		ranks := []*process{startRankHere(t, "for ever", env, 0), startRankHere(t, "for ever", env, 1)}
		awaitRunning(ranks...)
		for rank, holder := range ranks {
			startRankHere(t, "sum", env, rank).ends(false, fmt.Sprintf("rank %d is already claimed by process %d", rank, holder.cmd.Process.Pid))
		}
		wantUndisturbed(t, ranks, func() { _, _ = ranks[1].cmd.Process.Kill(), ranks[1].cmd.Wait() })
		allRight([]*process{startRankHere(t, "sum", env, 0), startRankHere(t, "sum", env, 1)})
	})
	for name, env := range map[string]string{"on another host": "", "within a port range": "GOCCL_PORT_RANGE=29490-29500"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newLab(t, 3)
			start := func(program string, rank, host int) *process {
				return l.start(l.Hosts[host], fmt.Sprint(rendezvous, env, " WORLD_SIZE=2 RANK=", rank), launched(t, program)...)
			}
			ranks := []*process{start("for ever", 0, 0), start("for ever", 1, 1)}
			awaitRunning(ranks...)
			for rank, p := range []*process{start("sum", 0, 1), start("sum", 1, 2)} {
				p.ends(false, fmt.Sprintf("rank %d is already claimed by another process, with which the job has begun", rank))
			}
			ranks[0].awaitOutput("refused a rank")
		})
	}
}

func TestAnotherUserCannotJoinOrMapMemory(t *testing.T) {
	t.Parallel()
	const nobody = 65534
	stranger := &syscall.Credential{Uid: nobody, Gid: nobody}
	probe := exec.CommandContext(t.Context(), "true")
	if probe.SysProcAttr = (&syscall.SysProcAttr{Credential: stranger}); probe.Run() != nil || os.Geteuid() == nobody {
		t.Skip("needs the right to start a process as another user")
	}
	// The stranger knows all the job's variables, and has a home or borrows the owner's.
	homes, err := os.MkdirTemp("", "homes")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(homes) })
	owners, strangers := filepath.Join(homes, "owner"), filepath.Join(homes, "stranger")
	if err := errors.Join(os.Chmod(homes, 0o755), os.Mkdir(owners, 0o755), os.Mkdir(strangers, 0o755), os.Chown(strangers, nobody, nobody)); err != nil {
		t.Fatal(err)
	}
	env := freeRendezvous(t, 2) + "NCCL_DEBUG=INFO HOME=" + owners
	ranks := []*process{startRankHere(t, "for ever", env, 0)}
	ranks[0].awaitOutput("waiting for ranks to join")
	for home, refusal := range map[string]string{strangers: "different secret", owners: "permission denied"} {
		// The test binary's folder is closed to other users.
		startHere(t, stranger, env+" RANK=1 HOME="+home, "/proc/self/exe", launchedArgument, "sum").ends(false, refusal)
	}
	ranks = append(ranks, startRankHere(t, "for ever", env, 1))
	awaitRunning(ranks...)

	// Shared memory has no name but these.
	self := fmt.Sprint("/proc/", ranks[0].cmd.Process.Pid)
	maps, err := os.ReadFile(self + "/maps")
	paths, _ := filepath.Glob(self + "/fd/*")
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "memfd:goccl") {
			paths = append(paths, self+"/map_files/"+strings.Fields(line)[0])
		}
	}
	if err != nil || !strings.Contains(string(maps), "memfd:goccl") {
		t.Fatalf("the job shares no memory: %v", err)
	}
	const open = `for path; do if true <"$path"; then exit 1; fi; done`
	startHere(t, stranger, "LC_ALL=C", append([]string{"sh", "-c", open, "sh", self + "/mem"}, paths...)...).ends(true, "Permission denied")
	wantUndisturbed(t, ranks, func() { _ = ranks[1].cmd.Process.Kill() })
}

func TestOneHostJobListensNowhereAndNeedsNoDevShm(t *testing.T) {
	t.Parallel()
	l := newLab(t, 1)
	l.on("mount -t tmpfs -o ro,size=4k tmpfs /dev/shm", l.Switch)
	ranks := l.startRanks("for ever", 2, rendezvous+"GOCCL_TRANSPORT=shm")
	awaitRunning(ranks...)
	if out, err := l.Hosts[0].Run(l.ctx, "! touch /dev/shm/file 2>/dev/null && ss -Hltun"); err != nil || out != "" {
		t.Errorf("%v; the job listens at:\n%s", err, out)
	}
}
