package engine

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/kernels/gpu"
)

// maxSharedBytes is the shared memory that a block gets without asking.
const maxSharedBytes = 48 << 10

// GPU is a device with the kernels loaded. It lasts as long as the process.
type GPU struct {
	*cuda.Device
	// ResidentBlocks is how many blocks of any of the kernels run at once.
	ResidentBlocks int
	functions      map[string]cuda.Function
	reductions     map[reduction]cuda.Function // the same, found without making a name
}

type reduction struct {
	t     kernels.Type
	kind  kernels.Op
	lines bool
}

var (
	gpusMu sync.Mutex
	gpus   = map[int]*GPU{}
)

// OpenGPU loads all kernels at once: loading one later could wait for a kernel
// that waits for us.
func OpenGPU(ordinal int) (*GPU, error) {
	gpusMu.Lock()
	defer gpusMu.Unlock()
	if g := gpus[ordinal]; g != nil {
		return g, nil
	}
	device, err := cuda.Open(ordinal)
	if err != nil {
		return nil, err
	}
	if device.Major < 7 {
		return nil, fmt.Errorf("GPU %d (%s) is sm_%d%d; the kernels need sm_70 or later", ordinal, device.Name, device.Major, device.Minor)
	}
	image, err := gpu.Image()
	if err != nil {
		return nil, err
	}
	module, err := device.Load(image)
	if err != nil {
		return nil, fmt.Errorf("loading the kernels, which need a driver for CUDA 12 or later: %w", err)
	}
	g := &GPU{Device: device, ResidentBlocks: math.MaxInt, functions: map[string]cuda.Function{}, reductions: map[reduction]cuda.Function{}}
	for _, t := range kernels.Types() {
		for _, op := range kernels.Ops() {
			if !kernels.Supports(t, op) {
				continue
			}
			for _, lines := range []bool{false, true} {
				name := gpu.KernelName(t, op, lines)
				if err := g.load(module, name); err != nil {
					return nil, err
				}
				g.reductions[reduction{t, op.Kind(), lines}] = g.functions[name]
			}
		}
	}
	if err := errors.Join(g.load(module, gpu.TransferKernel), g.load(module, gpu.PutKernel)); err != nil {
		return nil, err
	}
	gpus[ordinal] = g
	return g, nil
}

func (g *GPU) load(module cuda.Module, name string) error {
	f, err := g.Function(module, name)
	if err != nil {
		return err
	}
	g.functions[name] = f
	perSM, err := g.Occupancy(f, gpu.Threads, maxSharedBytes)
	g.ResidentBlocks = min(g.ResidentBlocks, perSM*g.SMs)
	return err
}
