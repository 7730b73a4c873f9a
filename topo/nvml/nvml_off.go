//go:build !cgo || nonvml

package nvml

import "github.com/goccl/goccl/topo"

// Supported says whether this build can open NVML.
const Supported = false

// GPUs finds no GPU in a build without NVML.
func GPUs() ([]topo.GPUInfo, error) { return nil, nil }
