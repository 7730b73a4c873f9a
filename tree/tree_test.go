package tree_test

import (
	"fmt"
	"math/bits"
	"slices"
	"testing"

	"github.com/goccl/goccl/tree"
)

func ExampleDouble() {
	for _, b := range tree.Double(6) {
		fmt.Print("root ", b.Root())
		for host := range 6 {
			if children := b.Children(host); children != nil {
				fmt.Print("; ", host, " -> ", children)
			}
		}
		fmt.Println()
	}
	// Output:
	// root 0; 0 -> [4]; 2 -> [1 3]; 4 -> [2 5]
	// root 5; 1 -> [0 3]; 3 -> [2 4]; 5 -> [1]
}

func TestTreesSpanTheHosts(t *testing.T) {
	for hosts := 1; hosts <= 300; hosts++ {
		for which, b := range tree.Double(hosts) {
			var seen []int
			var walk func(host, parent, depth int)
			walk = func(host, parent, depth int) {
				seen = append(seen, host)
				children := b.Children(host)
				if b.Parent(host) != parent || b.Depth(host) != depth || len(children) > 2 || depth > bits.Len(uint(hosts-1)) {
					t.Fatalf("tree %d of %d hosts: host %d lies below %d at depth %d, but has parent %d, depth %d and children %v",
						which, hosts, host, parent, depth, b.Parent(host), b.Depth(host), children)
				}
				for _, child := range children {
					walk(child, host, depth+1)
				}
			}
			walk(b.Root(), tree.NoParent, 0)
			slices.Sort(seen)
			if len(slices.Compact(seen)) != hosts || seen[0] != 0 || seen[hosts-1] != hosts-1 {
				t.Fatalf("tree %d of %d hosts holds %v", which, hosts, seen)
			}
		}
	}
}

func TestInnerHostsOfOneTreeAreLeavesOfTheOther(t *testing.T) {
	for hosts := 2; hosts <= 300; hosts++ {
		trees := tree.Double(hosts)
		for host := hosts % 2; host < hosts; host++ {
			if trees[0].Children(host) != nil && trees[1].Children(host) != nil {
				t.Errorf("host %d of %d has children in both trees", host, hosts)
			}
		}
	}
}

func TestOnlyHeadsTalkToTheNetwork(t *testing.T) {
	first := [][]int{{0, 1, 2}, {3, 4, 5}}
	second := [][]int{{1, 2, 0}, {4, 5, 3}}
	for rank, want := range [][]int{{1, 2, 3}, {0, 2, 4}, {0, 1}, {0, 4, 5}, {1, 3, 5}, {3, 4}} {
		p := tree.Channels(rank, [][2][][]int{{first, first}, {second, second}})
		if got := p.Peers(); !slices.Equal(got, want) || len(p.Channels) != 2 {
			t.Errorf("rank %d has %d channels and peers %v, want 2 and %v", rank, len(p.Channels), got, want)
		}
	}
}

func TestNoPlanForBadHosts(t *testing.T) {
	good := [][]int{{0}, {1}}
	for _, doubles := range [][][2][][]int{nil, {{}}, {{good, nil}}, {{good, {{0, 1}, {}}}}, {{good, good}, {good, {{1}}}}} {
		if p := tree.Channels(0, doubles); p != nil {
			t.Errorf("%v gives\n%v", doubles, p)
		}
	}
}
