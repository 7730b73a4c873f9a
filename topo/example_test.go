package topo_test

import (
	"fmt"
	"log"

	"github.com/goccl/goccl/topo"
)

func ExampleLoad() {
	m, err := topo.Load("topotest/testdata/mesh8-2nic.xml", topo.Options{})
	if err != nil {
		log.Fatal(err)
	}
	for _, to := range m.GPUs[1:3] {
		path := m.GPUPath(m.GPUs[0], to)
		fmt.Println(path.Type, path.GBps, "GB/s")
	}
	// Output:
	// NVL 40 GB/s
	// NVL 20 GB/s
}
