package doctor

import (
	"fmt"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/sysfile"
)

// cpuGroups returns the directories of the cgroups that can limit the process's CPU
// time: its own and those above, as far as they are mounted.
func (e *exam) cpuGroups() (dirs []string) {
	own := map[string]string{} // by the type of file system
	for line := range strings.Lines(sysfile.Read(e.path("proc/self/cgroup"))) {
		// ID:CONTROLLERS:PATH, without controllers in version 2.
		if f := strings.SplitN(strings.TrimSpace(line), ":", 3); len(f) == 3 && f[1] == "" {
			own["cgroup2"] = f[2]
		} else if len(f) == 3 && slices.Contains(strings.Split(f[1], ","), "cpu") {
			own["cgroup"] = f[2]
		}
	}
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace
	for line := range strings.Lines(sysfile.Read(e.path("proc/self/mountinfo"))) {
		// ID PARENT DEVICE ROOT MOUNTPOINT ... - TYPE SOURCE OPTIONS
		before, after, _ := strings.Cut(line, " - ")
		mount, kind := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(kind) < 3 || own[kind[0]] == "" || kind[0] == "cgroup" && !slices.Contains(strings.Split(kind[2], ","), "cpu") {
			continue
		}
		below, inside := strings.CutPrefix(own[kind[0]]+"/", strings.TrimSuffix(unescape(mount[3]), "/")+"/")
		if !inside || strings.HasPrefix(below, "../") {
			continue
		}
		for below = path.Clean(below); ; below = path.Dir(below) {
			if dirs = append(dirs, path.Join(unescape(mount[4]), below)); below == "." || below == "/" {
				break
			}
		}
	}
	return dirs
}

// cpuQuota returns the lowest quota, in CPUs, and the cgroup that has it.
func (e *exam) cpuQuota() (cpus float64, group string) {
	cpus = math.Inf(1)
	for _, dir := range e.cpuGroups() {
		quota, period := sysfile.Int(-1, e.path(dir, "cpu.cfs_quota_us")), sysfile.Int(0, e.path(dir, "cpu.cfs_period_us"))
		_, _ = fmt.Sscan(sysfile.Read(e.path(dir, "cpu.max")), &quota, &period) // "max 100000" changes neither
		if quota > 0 && period > 0 && float64(quota)/float64(period) < cpus {
			cpus, group = float64(quota)/float64(period), dir
		}
	}
	return cpus, group
}

func (e *exam) checkCPU() {
	c := e.check("cpu")
	quota, group := e.cpuQuota()
	if quota >= float64(e.Cores) {
		c.ok("%s, and no quota that holds them back", Count(e.Cores, "core"))
		return
	}
	ranks, _ := strconv.Atoi(e.getenv("LOCAL_WORLD_SIZE"))
	if ranks < 1 && e.gpus != nil {
		ranks = len(e.gpus.GPUs)
	}
	ranks = max(1, ranks)
	text := fmt.Sprintf("the cgroup %s allows %.3g CPUs on %s", group, quota, Count(e.Cores, "core"))
	for line := range strings.Lines(sysfile.Read(e.path(group, "cpu.stat"))) {
		var times int
		if _, err := fmt.Sscanf(line, "nr_throttled %d", &times); err == nil && times > 0 {
			text += ", and has been throttled " + Count(times, "time")
		}
	}
	const remedy = "Allow a CPU for each rank and its helper threads, or replace the quota by a set of cores: docker --cpuset-cpus, or Kubernetes' static CPU policy."
	if quota < float64(ranks) {
		c.say(Warning, fmt.Sprintf("%s: too few for %s, and every rank of a job waits for one that is throttled", text, Count(ranks, "rank")), remedy)
	} else {
		c.say(Note, text+"; every rank of a job waits for one that is throttled", remedy)
	}
}
