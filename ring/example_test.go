package ring_test

import (
	"fmt"
	"log"

	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/topo"
)

func ExamplePack() {
	m, err := topo.Load("../topo/topotest/testdata/mesh8-2nic.xml", topo.Options{})
	if err != nil {
		log.Fatal(err)
	}
	p, err := ring.Pack(m, ring.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("the rings carry %.0f GB/s, and none could carry more than %.0f\n", p.TotalGBps, p.BoundGBps)
	// Output: the rings carry 120 GB/s, and none could carry more than 120
}
