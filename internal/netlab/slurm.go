package netlab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
)

// ErrNoSlurm says that this machine or user cannot run Slurm.
var ErrNoSlurm = errors.New("needs root, slurmctld, slurmd, srun and munged")

// SlurmEnv belongs in the environment of srun.
const SlurmEnv = "SLURM_CONF=/run/slurm.conf"

// slurmConf needs no accounting or cgroups, and keeps all state inside the lab.
const slurmConf = `ClusterName=lab
SlurmctldHost=host0(10.77.0.1)
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-%%n
SlurmdPidFile=/run/slurmd-%%n.pid
SlurmctldPidFile=/run/slurmctld.pid
NodeName=host[0-%d] NodeAddr=10.77.0.[1-%d] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
`

// The plugin for cgroup v1 is the one that starts without touching the machine's cgroups.
const prepareSlurm = `echo '%s' >/run/slurm.conf
echo CgroupPlugin=cgroup/v1 >/run/cgroup.conf
umask 077
head -c 64 /dev/urandom >/run/munge.key
munged --force --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munge.pid \
	--log-file /run/munge.log --seed-file /run/munge.seed`

// StartSlurm makes the hosts a Slurm cluster, with four CPUs each, until the lab
// closes. They may still be registering when it returns. The daemons log to /run/slurm.log.
func (l *Lab) StartSlurm(ctx context.Context) error {
	if _, err := exec.LookPath("slurmctld"); err != nil || os.Geteuid() != 0 {
		return ErrNoSlurm
	}
	_, err := l.Switch.Run(ctx, fmt.Sprintf(prepareSlurm, fmt.Sprintf(slurmConf, len(l.Hosts)-1, len(l.Hosts))))
	start := func(h *Host, daemon string) {
		if err == nil {
			_, err = h.Run(ctx, fmt.Sprintf("mkdir -p /run/slurm-%s; %s %s -D >>/run/slurm.log 2>&1 &", h.Name, SlurmEnv, daemon))
		}
	}
	start(l.Hosts[0], "slurmctld")
	for _, h := range l.Hosts {
		start(h, "slurmd")
	}
	return err
}
