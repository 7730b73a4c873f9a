// Package sysfile reads sysfs and procfs. Containers and virtual machines hide any
// part of them, so a file that cannot be read is a value unknown, and no error.
package sysfile

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Read returns a file's text, or "".
func Read(path ...string) string {
	data, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(data))
}

// Int returns the number in a file, or absent.
func Int(absent int, path ...string) int {
	n, err := strconv.ParseInt(Read(path...), 0, 0)
	if err != nil {
		return absent
	}
	return int(n)
}

// List returns the names in a directory, shorter first so that mlx5_2 precedes mlx5_10.
func List(path ...string) []string {
	entries, _ := os.ReadDir(filepath.Join(path...)) // on an error, those read so far
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	slices.SortStableFunc(names, func(a, b string) int { return len(a) - len(b) })
	return names
}

var function = regexp.MustCompile(`^[[:xdigit:]]{4,8}:[[:xdigit:]]{2}:[[:xdigit:]]{2}\.[[:xdigit:]]$`)

// PCIChain returns the directories of the PCI functions that lead to a device,
// the root port first. It is empty for a virtual device.
func PCIChain(link string) []string {
	dir, err := filepath.EvalSymlinks(link)
	if err != nil {
		return nil
	}
	var chain []string
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if function.MatchString(filepath.Base(dir)) {
			chain = append(chain, dir)
		} else if len(chain) > 0 {
			break
		}
	}
	slices.Reverse(chain)
	return chain
}
