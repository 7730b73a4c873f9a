package doctor

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/config"
)

func (e *exam) checkSettings() {
	c := e.check("settings")
	cfg, err := e.Config, e.ConfigErr
	if err != nil {
		for line := range strings.Lines(err.Error()) {
			c.say(Fault, strings.TrimSpace(line), "Correct or unset it. No job starts until then, and the other checks assume the defaults.")
		}
		cfg, _ = config.Parse(func(string) (string, bool) { return "", false }) // nothing can be malformed
	} else if len(cfg.Given) == 0 {
		c.ok("all are at their defaults")
	} else {
		c.ok("in force: %v", cfg)
	}
	e.config = cfg
	e.checkNames(c)
	for _, note := range cfg.Notes {
		if name, _, _ := strings.Cut(note, " "); !slices.Contains(cfg.Unknown, name) {
			c.say(Note, note, "")
		}
	}
	for _, file := range [][2]string{{"NCCL_DEBUG_FILE", cfg.DebugFile}, {"NCCL_TOPO_DUMP_FILE", cfg.TopoDumpFile}} {
		dir := filepath.Dir(file[1])
		if file[1] == "" || strings.Contains(dir, "%") || unix.Access(file[1], unix.W_OK) == nil {
			continue
		}
		if err := unix.Access(dir, unix.W_OK); err != nil {
			c.say(Fault, fmt.Sprintf("%s cannot be written in %s: %v", file[0], dir, err), "Name a file in a directory that exists and is yours.")
		}
	}
}

// checkNames shows no value: a misspelt GOCCL_TOKEN is still a secret.
func (e *exam) checkNames(c check) {
	names, known := slices.Clone(e.config.Unknown), config.Names()
	for _, entry := range e.Environ {
		name, _, _ := strings.Cut(entry, "=")
		names = append(names, name)
	}
	slices.Sort(names)
	var foreign []string
	for _, name := range slices.Compact(names) {
		if slices.Contains(known, name) {
			continue
		}
		if meant := resembles(name, known); meant != "" {
			c.say(Fault, name+" has no effect: there is no such setting", "Did you mean "+meant+"?")
		} else if strings.HasPrefix(name, "GOCCL_") {
			c.say(Warning, name+" has no effect: there is no such setting", "Unset it, or find the setting in docs/settings.md.")
		} else if strings.HasPrefix(name, "NCCL_") {
			foreign = append(foreign, name)
		}
	}
	if foreign != nil {
		c.say(Note, "passed over, since goccl has no such setting: "+strings.Join(foreign, ", "), "")
	}
}

// resembles returns the setting that name is likely a slip for, or "".
func resembles(name string, known []string) (meant string) {
	prefix, rest, _ := strings.Cut(strings.ToUpper(name), "_")
	// RCCL_, HCCL_ and the like belong to other libraries.
	near := func(ours string) bool { return prefix != "" && prefix[0] == ours[0] && distance(prefix, ours) <= 1 }
	if !near("NCCL") && !near("GOCCL") {
		return ""
	}
	best := 3
	for _, setting := range known {
		_, theirs, _ := strings.Cut(setting, "_")
		d := distance(rest, theirs)
		// Real names lie close together: NCCL_PXN_DISABLE is no slip for NCCL_P2P_DISABLE.
		if d == 2 && (len(rest) < 8 || !strings.HasPrefix(theirs, rest[:3])) {
			continue
		}
		if d < best || d == best && meant != "" && setting[0] == prefix[0] {
			meant, best = setting, d
		}
	}
	return meant
}

// distance counts the insertions, deletions, changes and swaps of neighbours from a to b.
func distance(a, b string) int {
	var before, last []int
	for i := range len(a) + 1 {
		row := make([]int, len(b)+1)
		for j := range row {
			switch {
			case i == 0 || j == 0:
				row[j] = i + j
			case a[i-1] == b[j-1]:
				row[j] = last[j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				row[j] = 1 + min(before[j-2], last[j], row[j-1])
			default:
				row[j] = 1 + min(last[j-1], last[j], row[j-1])
			}
		}
		before, last = last, row
	}
	return last[len(b)]
}

// checkFilter reports a device list that matches nothing, or has entries that do not.
func checkFilter(c check, setting string, filter config.Filter, existing []string, matchesAny func(config.Filter) bool) (matches bool) {
	if !filter.Set() {
		return true
	}
	remedy := "Correct or unset it. This host has: " + some(existing) + "."
	if !matchesAny(filter) {
		c.say(Fault, fmt.Sprintf("%s=%v matches nothing", setting, filter), remedy)
		return false
	}
	for _, entry := range filter.Entries() {
		if !matchesAny(entry) {
			c.say(Warning, fmt.Sprintf("%v in %s=%v matches nothing", entry, setting, filter), remedy)
		}
	}
	return true
}

func (e *exam) checkInterfaces() {
	filter, family := e.config.Interfaces, e.config.Sockets.Family
	names := namesOf(e.Interfaces, func(i Interface) string { return i.Name })
	matches := checkFilter(e.check("settings"), "NCCL_SOCKET_IFNAME", filter, names, func(f config.Filter) bool {
		return slices.ContainsFunc(names, func(name string) bool { return f.Match(name, 0) })
	})
	var found []string
	for _, i := range e.Interfaces {
		if at := slices.IndexFunc(i.Addrs, func(ip netip.Addr) bool { return family.Has(ip) }); at >= 0 && filter.Match(i.Name, 0) {
			e.sockets, found = append(e.sockets, i.Name), append(found, fmt.Sprintf("%s (%v)", i.Name, i.Addrs[at]))
		}
	}
	switch c := e.check("network"); {
	case found != nil:
		c.ok("other hosts may reach this one at %s", some(found))
	case !matches:
	case filter.Set() || family != "":
		c.say(Warning, "the settings leave no address that other hosts can reach, so jobs must stay on this host",
			"Correct or unset NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY.")
	default:
		c.say(Note, "no interface has an address that other hosts can reach", "For jobs that span hosts, bring one up and give it an address.")
	}
}
