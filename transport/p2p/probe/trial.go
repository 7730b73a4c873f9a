package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

const (
	// stallLimit is fifty times what a PCIe link of one Gen1 lane needs for a target. It
	// grows with what the rehearsal took, since other work may hold the GPU.
	stallLimit = time.Second
	// stageLimit is for the stages that stay within one GPU.
	stageLimit = 5 * time.Second
)

// A runner is where the transfer kernel runs: a cuda.Child, or this process.
type runner interface {
	Import(ctx context.Context, file *os.File, size int) (cuda.Ptr, error)
	Run(ctx context.Context, blocks, threads, sharedBytes int, args []byte) error
	Unmap(ctx context.Context) error
}

const (
	blocks = 2
	// The kernel's state follows the trial's own pattern, and starts with the program.
	stateBytes, lanesAt, statusAt = 4096, 1024, 2048
)

// copyProgram is the code of a plan that copies its input to its output.
var copyProgram = slices.Concat(
	hostmem.AsBytes([]gpu.Program{{Steps: 1, Operands: 2}}),
	hostmem.AsBytes([]gpu.Step{{Kind: uint16(plan.Copy), Srcs: 1, Dsts: 1, Wave: 1}}),
	hostmem.AsBytes([]gpu.Operand{{Link: -1, Buffer: uint8(plan.Input)}, {Link: -1, Buffer: uint8(plan.Output), Outgoing: 1}}),
)

// trial is one probe, at the GPU whose kernel crosses.
type trial struct {
	Prober
	runner runner
	// overdue is called when a crossing starts to look like a stall.
	overdue func()

	ours, theirs cuda.Ptr // as the runner sees them
	limit        time.Duration
}

func (t *trial) run(ctx context.Context, target *os.File, seed uint64) (err error) {
	// Unlike memory from Alloc, this is freed without waiting for the rank's kernels.
	// The runner's mapping keeps it alive for a kernel that is stuck.
	memory, err := t.Device.NewShared(Bytes + stateBytes)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, memory.Close()) }()
	if err := within(ctx, stageLimit, func(ctx context.Context) error { return t.rehearse(ctx, memory, target) }); err != nil {
		return fmt.Errorf("a probe within one GPU: %w", err)
	}
	if err := t.cross(ctx, t.ours, t.theirs, "loads"); err != nil {
		return err
	}
	if err := verify(t.Device, t.Stream, memory.Ptr, seed, "loaded"); err != nil {
		return err
	}
	if err := write(t.Device, t.Stream, memory.Ptr, ^seed); err != nil {
		return err
	}
	if err := t.cross(ctx, t.theirs, t.ours, "stores"); err != nil {
		return err
	}
	return within(ctx, stageLimit, t.runner.Unmap)
}

// rehearse times the kernel on our own memory.
func (t *trial) rehearse(ctx context.Context, memory *cuda.Shared, target *os.File) error {
	state := make([]byte, stateBytes)
	copy(state, copyProgram)
	if err := cmp.Or(t.Device.FillAsync(memory.Ptr, 0, Bytes, t.Stream), t.Device.Write(memory.Ptr+Bytes, state, t.Stream)); err != nil {
		return err
	}
	file, err := devmem.Export(memory)
	if err != nil {
		return err
	}
	defer file.Close()
	if t.ours, err = t.runner.Import(ctx, file, memory.Size); err != nil {
		return err
	}
	if t.theirs, err = t.runner.Import(ctx, target, Bytes); err != nil {
		return err
	}
	start := time.Now()
	err = t.copy(ctx, t.ours, t.ours+Bytes/2, Bytes/2)
	t.limit = stallLimit + 8*time.Since(start)
	return err
}

func (t *trial) cross(ctx context.Context, dst, src cuda.Ptr, verb string) error {
	defer time.AfterFunc(t.limit/4, t.overdue).Stop()
	err := within(ctx, t.limit, func(ctx context.Context) error { return t.copy(ctx, dst, src, Bytes) })
	switch {
	case err == nil || ctx.Err() != nil:
		return err
	case errors.Is(err, errLate):
		return BrokenError(fmt.Sprintf("a kernel that %s %d MiB %v", verb, Bytes>>20, err))
	}
	return BrokenError(fmt.Sprintf("a kernel that %s %d MiB failed (%v)", verb, Bytes>>20, err))
}

func (t *trial) copy(ctx context.Context, dst, src cuda.Ptr, bytes uint32) error {
	state := uint64(t.ours + Bytes)
	args := gpu.TransferArgs{Count: 1, Args: gpu.Args{
		Lanes: state + lanesAt, Status: state + statusAt, Size: 1, WideSize: 1, MaxOperands: 2, CachedBytes: uint32(len(copyProgram)),
	}}
	args.Few[0] = gpu.Transfer{
		Src: uint64(src), Dst: uint64(dst), Count: uint64(bytes), Program: state, Rounds: 1, ChunkLen: bytes / blocks, Lanes: blocks, Blocks: blocks,
	}
	return t.runner.Run(ctx, blocks, gpu.Threads, args.SharedBytes(), gpu.Bytes(&args))
}
