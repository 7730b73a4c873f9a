// Package netlab builds a cluster out of Linux namespaces, for tests and measurements.
// It needs util-linux and iproute2, and either root or user namespaces. No route leads
// out of the cluster, and no process in it outlives it.
//
// Host i is called "hosti", and its eth0 has 10.77.0.(i+1) and fd77::(i+1). Like real
// hosts, each has a boot id of its own, resolves its own name to 127.0.1.1, and lists
// before eth0 a docker0 at 172.17.0.1 and a veth that leads nowhere.
package netlab

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// ErrUnavailable says that this machine or user cannot make namespaces.
var ErrUnavailable = errors.New("needs nsenter, ip and the right to make namespaces")

const (
	// MaxHosts is the most hosts in a lab.
	MaxHosts = 99
	// On is a program inside the lab that becomes a command on a host: On HOST PROGRAM ARGUMENT...
	On = "/run/lab/on"
	// Shell is a program inside the lab that works like ssh: Shell HOST COMMAND...
	Shell = "/run/lab/rsh"
)

//go:embed setup.sh
var setup string

// Lab is hosts on one switch.
type Lab struct {
	Hosts []*Host
	// Switch has no address. Host i is plugged into its interface "porti".
	Switch *Host

	holder *exec.Cmd // the first process in the lab, which lives until its input ends
	input  io.Closer
}

// Host is a place to run commands.
type Host struct {
	Name, IPv4, IPv6 string
	lab              *Lab
}

// New builds a lab. The caller must close it.
func New(ctx context.Context, hosts int) (*Lab, error) {
	if hosts < 1 || hosts > MaxHosts {
		return nil, fmt.Errorf("a lab has 1 to %d hosts, not %d", MaxHosts, hosts)
	}
	l := &Lab{holder: exec.Command("cat")}
	l.Switch = &Host{lab: l}
	attr := &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		attr.Cloneflags |= syscall.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	l.holder.SysProcAttr = attr
	var err error
	if l.input, err = l.holder.StdinPipe(); err != nil {
		return nil, err
	}
	if err := l.holder.Start(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	const prepare = "mount --make-rprivate /; mount -t proc proc /proc; mount -t tmpfs tmpfs /run; ip link add switch up type bridge"
	if _, err := l.Switch.Run(ctx, prepare); err != nil {
		return nil, errors.Join(fmt.Errorf("%w: %w", ErrUnavailable, err), l.Close())
	}
	if _, err := l.Switch.Run(ctx, fmt.Sprintf("last=%d\n%s", hosts-1, setup)); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	for i := range hosts {
		l.Hosts = append(l.Hosts, &Host{fmt.Sprint("host", i), fmt.Sprint("10.77.0.", i+1), fmt.Sprint("fd77::", i+1), l})
	}
	return l, nil
}

// Close kills every process in the lab.
func (l *Lab) Close() error { return errors.Join(l.input.Close(), l.holder.Wait()) }

// Command prepares a program to run on the host, as root there and in the directory /.
// If ctx ends, Wait returns, and the program runs on until the lab closes.
func (h *Host) Command(ctx context.Context, argv ...string) *exec.Cmd {
	args := []string{"--target", strconv.Itoa(h.lab.holder.Process.Pid), "--pid", "--net", "--mount"}
	if os.Geteuid() != 0 {
		args = append(args, "--user", "--preserve-credentials")
	}
	if h.Name != "" {
		args = append(args, On, h.Name)
	}
	cmd := exec.CommandContext(ctx, "nsenter", append(args, argv...)...)
	cmd.Env = append(os.Environ(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.WaitDelay = time.Second
	return cmd
}

// Run runs a shell script on the host, and returns its output.
func (h *Host) Run(ctx context.Context, script string) (string, error) {
	var problems bytes.Buffer
	cmd := h.Command(ctx, "sh", "-ec", script)
	cmd.Stderr = &problems
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, bytes.TrimSpace(problems.Bytes()))
	}
	return string(out), err
}

// Shape limits each host's link, in both directions, to a rate that counts the
// Ethernet, IP and TCP headers. Each end has a queue of 20 ms.
func (l *Lab) Shape(ctx context.Context, megabits int) error {
	var script strings.Builder
	for i, h := range l.Hosts {
		limit := fmt.Sprintf("root tbf rate %dmbit burst 256kb latency 20ms", megabits)
		fmt.Fprintf(&script, "tc qdisc replace dev port%d %s\ntc -n %s qdisc replace dev eth0 %[2]s\n", i, limit, h.Name)
	}
	_, err := l.Switch.Run(ctx, script.String())
	return err
}

// UseCongestionControl has TCP between the hosts run one of the kernel's algorithms.
func (l *Lab) UseCongestionControl(ctx context.Context, name string) error {
	for _, h := range l.Hosts {
		out, err := h.Command(ctx, "ip", "route", "replace", "10.77.0.0/24", "dev", "eth0", "congctl", name).CombinedOutput()
		if err != nil {
			return fmt.Errorf("congestion control %q: %w: %s", name, err, bytes.TrimSpace(out))
		}
	}
	return nil
}

// Sent returns the bytes that have left by eth0. Headers count once for each batch of
// segments, since the link offloads segmentation.
func (h *Host) Sent(ctx context.Context) (int, error) {
	out, err := h.Run(ctx, "cat /sys/class/net/eth0/statistics/tx_bytes")
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(out))
}
