package launch

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// procStat is part of /proc/PID/stat.
type procStat struct {
	name    string // the first 15 bytes of the program's name
	state   string
	parent  int
	started string // clock ticks since boot
}

func readProcStat(pid int) (procStat, error) {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return procStat{}, err
	}
	// The name is in parentheses, and may itself hold some.
	line := string(data)
	start, end := strings.IndexByte(line, '('), strings.LastIndexByte(line, ')')
	fields := strings.Fields(line[end+1:])
	if start < 0 || end < start || len(fields) < 20 {
		return procStat{}, fmt.Errorf("/proc/%d/stat is cut short", pid)
	}
	parent, err := strconv.Atoi(fields[1])
	return procStat{name: line[start+1 : end], state: fields[0], parent: parent, started: fields[19]}, err
}

// ancestorID identifies the nearest ancestor that runs the named program. No
// other process has the same id until the host reboots.
func ancestorID(name string) (id string, found bool) {
	for pid := os.Getppid(); pid > 0; {
		stat, err := readProcStat(pid)
		if err != nil {
			break
		}
		if stat.name == name {
			return fmt.Sprintf("%s %d %s", name, pid, stat.started), true
		}
		pid = stat.parent
	}
	return "", false
}
