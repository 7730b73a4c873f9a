package hostmem_test

import (
	"errors"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/hostmem"
)

// policy asks the kernel about the page at the start of mem.
func policy(t *testing.T, mem []byte, flags uintptr) int {
	t.Helper()
	var answer int32
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&answer)), 0, 0, hostmem.Address(mem), flags, 0)
	if errno != 0 {
		t.Skipf("this system does not show memory policies: %v", errno)
	}
	return int(answer)
}

func placed(node hostmem.Node, size int) (private, shared []byte, err error) {
	file, err := node.NewFile(size)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	shared, err = hostmem.Map(file)
	private, privateErr := node.Private(size)
	return private, shared, errors.Join(err, privateErr)
}

func TestPagesLieOnTheirNode(t *testing.T) {
	const size, page = 1 << 20, 4096
	const ofAddress, asNode, preferred = 2, 1, 1 // MPOL_F_ADDR, MPOL_F_NODE, MPOL_PREFERRED
	memories, _ := filepath.Glob("/sys/devices/system/node/node*/memory[0-9]*")
	nodes := map[int]bool{}
	for _, path := range memories {
		if number, err := strconv.Atoi(strings.TrimPrefix(filepath.Base(filepath.Dir(path)), "node")); err == nil {
			nodes[number] = true
		}
	}
	if len(nodes) == 0 {
		nodes[0] = true
	}
	for number := range nodes {
		private, shared, err := placed(hostmem.OnNode(number), size)
		if err != nil {
			t.Fatal(err)
		}
		for kind, mem := range map[string][]byte{"private": private, "shared": shared} {
			for at := 0; at < size; at += page {
				mem[at] = 1
				if mode, node := policy(t, mem[at:], ofAddress), policy(t, mem[at:], ofAddress|asNode); mode != preferred || node != number {
					t.Fatalf("%s memory for node %d has policy %d and lies on node %d", kind, number, mode, node)
				}
			}
			if err := hostmem.Unmap(mem); err != nil {
				t.Fatal(err)
			}
		}
		t.Logf("node %d holds its pages", number)
	}
}

func TestAnAbsentNodeStillGivesMemory(t *testing.T) {
	private, shared, err := placed(hostmem.OnNode(1000), 4096)
	if err != nil {
		t.Fatal(err)
	}
	private[0], shared[0] = 1, 1
	if err := errors.Join(hostmem.Unmap(private), hostmem.Unmap(shared)); err != nil {
		t.Fatal(err)
	}
}
