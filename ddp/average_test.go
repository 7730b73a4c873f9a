package ddp_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/x448/float16"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
	"github.com/goccl/goccl/internal/cuda"
)

var floats = []comm.DataType{comm.TypeFloat32, comm.TypeFloat64, comm.TypeFloat16, comm.TypeBFloat16}

var epsilon = map[comm.DataType]float64{comm.TypeFloat64: 0x1p-50, comm.TypeFloat32: 0x1p-21, comm.TypeFloat16: 0x1p-10, comm.TypeBFloat16: 0x1p-7}

// encode is exact for what the tests give it.
func encode(t comm.DataType, values []float64) (data []byte) {
	for _, v := range values {
		switch bits := math.Float32bits(float32(v)); t {
		case comm.TypeFloat64:
			data = binary.LittleEndian.AppendUint64(data, math.Float64bits(v))
		case comm.TypeFloat32:
			data = binary.LittleEndian.AppendUint32(data, bits)
		case comm.TypeFloat16:
			data = binary.LittleEndian.AppendUint16(data, float16.Fromfloat32(float32(v)).Bits())
		default:
			data = binary.LittleEndian.AppendUint16(data, uint16(bits>>16))
		}
	}
	return data
}

func decode(t comm.DataType, data []byte) (values []float64) {
	for b := range slices.Chunk(data, t.Size()) {
		switch t {
		case comm.TypeFloat64:
			values = append(values, math.Float64frombits(binary.LittleEndian.Uint64(b)))
		case comm.TypeFloat32:
			values = append(values, float64(math.Float32frombits(binary.LittleEndian.Uint32(b))))
		case comm.TypeFloat16:
			values = append(values, float64(float16.Frombits(binary.LittleEndian.Uint16(b)).Float32()))
		default:
			values = append(values, float64(math.Float32frombits(uint32(binary.LittleEndian.Uint16(b))<<16)))
		}
	}
	return values
}

// noise gives numbers within ±4 that every type holds exactly.
func noise(count int, seeds ...int) []float64 {
	seed := uint64(0)
	for _, s := range seeds {
		seed = seed*1009 + uint64(s)
	}
	random, values := rand.New(rand.NewPCG(seed, 0)), make([]float64, count)
	for i := range values {
		values[i] = float64(random.IntN(257)-128) / 32
	}
	return values
}

// drawPasses gives each rank the examples of each of its passes.
func drawPasses(random *rand.Rand, ranks, step int) [][]int {
	passes := make([][]int, ranks)
	for rank := range passes {
		switch step {
		case 0:
			passes[rank] = []int{8}
		case 1:
			passes[rank] = []int{random.IntN(3) * 50_001}
		case 2:
			passes[rank] = []int{0}
		default:
			for range 1 + random.IntN(3) {
				passes[rank] = append(passes[rank], random.IntN(4)*7)
			}
		}
	}
	return passes
}

func TestGradientsBecomeTheMeanOverAllExamples(t *testing.T) {
	inBothMemories(t, func(t *testing.T, onDevice bool) {
		sizes, seeds := []int{1, 2, 3, 5}, 6
		if onDevice {
			sizes, seeds = []int{1, 3}, 2
		}
		for _, ranks := range sizes {
			var results sync.Map
			onRanks(t, ranks, func(ctx context.Context, c *comm.Comm) error {
				p := newPlace(onDevice)
				for seed := range seeds {
					if err := averageRandomModel(ctx, c, p, seed, &results); err != nil {
						return fmt.Errorf("%d ranks, seed %d: %w", ranks, seed, err)
					}
				}
				return nil
			})
		}
	})
}

func averageRandomModel(ctx context.Context, c *comm.Comm, p place, seed int, results *sync.Map) error {
	random := rand.New(rand.NewPCG(uint64(seed), uint64(c.Size()))) // the same on all ranks
	var params []ddp.Param
	for i := range 8 {
		t, count := floats[i/2], []int{0, 1, 33, 2049, 4500}[(i+random.IntN(2)+seed)%5]
		param := ddp.Param{Value: p.alloc(count, t)}
		if p.write(param.Value, encode(t, noise(count, c.Rank(), i))); (i+c.Rank())%2 == 0 {
			param.Grad = p.alloc(count, t)
		}
		params = append(params, param)
	}
	counter := []int64{int64(c.Rank() + 7)}
	options := []ddp.Option{
		ddp.WithStream(uintptr(p.stream)), ddp.WithState(comm.Slice(counter)),
		ddp.WithSteps(c.Rank() + 3), ddp.WithBucketBytes([]int{0, 9000, 1}[seed%3]),
	}
	wireError := 0.0
	if seed%2 == 1 {
		options, wireError = append(options, ddp.WithBFloat16()), epsilon[comm.TypeBFloat16]
	}
	r, err := ddp.New(ctx, c, params, options...)
	if err != nil {
		return err
	}
	defer r.Close()
	for i, param := range params {
		if !bytes.Equal(p.read(param.Value), encode(param.Value.Type(), noise(param.Value.Len(), 0, i))) || counter[0] != 7 || r.Steps() != 3 {
			return fmt.Errorf("parameter %d, the counter %d or the steps %d are not rank 0's", i, counter[0], r.Steps())
		}
	}

	for step := range 5 {
		passes := drawPasses(random, c.Size(), step)
		for pass, examples := range passes[c.Rank()] {
			last := pass == len(passes[c.Rank()])-1
			if last {
				r.Begin(ctx, examples)
			}
			for n, i := range rand.New(rand.NewPCG(uint64(step), uint64(c.Rank()))).Perm(len(params)) {
				g := r.Grad(i)
				values := noise(g.Len(), step, c.Rank(), pass, i)
				if examples == 0 { // a mean of nothing
					values = slices.Repeat([]float64{math.NaN()}, g.Len())
				}
				if p.write(g, encode(g.Type(), values)); last && n < 6 {
					r.Ready(i)
				}
			}
			if !last {
				r.Accumulate(examples)
			}
		}
		err := r.Step(ctx, func() error {
			for i := range params {
				g := r.Grad(i)
				data, want := p.read(g), meanOf(passes, g.Len(), step, i)
				if first, _ := results.LoadOrStore([3]int{seed, step, i}, string(data)); first != string(data) {
					return fmt.Errorf("gradient %d differs between ranks", i)
				}
				for k, got := range decode(g.Type(), data) {
					if !(math.Abs(got-want[k]) <= 4*max(epsilon[g.Type()], wireError)) {
						return fmt.Errorf("gradient %d (%v) has %v at %d, want %v", i, g.Type(), got, k, want[k])
					}
				}
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("step %d with passes %v: %w", step, passes, err)
		}
	}
	return errors.Join(r.Finish(ctx), r.Close())
}

func meanOf(passes [][]int, count, step, param int) []float64 {
	mean, total := make([]float64, count), 0
	for rank := range passes {
		for pass, examples := range passes[rank] {
			total += examples
			for k, v := range noise(count, step, rank, pass, param) {
				mean[k] += v * float64(examples)
			}
		}
	}
	for k := range mean {
		mean[k] /= float64(max(1, total))
	}
	return mean
}

func TestNarrowFloatsRoundToEvenAndDoNotOverflow(t *testing.T) {
	inBothMemories(t, func(t *testing.T, onDevice bool) {
		onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
			p := newPlace(onDevice)
			params := []ddp.Param{{Value: p.alloc(4, comm.TypeFloat32)}, {Value: p.alloc(1, comm.TypeFloat16)}}
			r := get(ddp.New(ctx, c, params, ddp.WithBFloat16(), ddp.WithStream(uintptr(p.stream))))
			defer r.Close()
			p.write(r.Grad(0), encode(comm.TypeFloat32, []float64{1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-8 + 0x1p-20, math.Inf(-1)}))
			p.write(r.Grad(1), encode(comm.TypeFloat16, []float64{60000}))
			r.Accumulate(1 << 20)
			r.Begin(ctx, 0)
			err := r.Step(ctx, noUpdate)
			got := append(decode(comm.TypeFloat32, p.read(r.Grad(0))), decode(comm.TypeFloat16, p.read(r.Grad(1)))...)
			if want := []float64{1, 1 + 0x1p-6, 1 + 0x1p-7, math.Inf(-1), 60000}; err == nil && !slices.Equal(got, want) {
				err = fmt.Errorf("got %v, want %v", got, want)
			}
			return errors.Join(err, r.Finish(ctx))
		})
	})
}

// Rank 1 can end its step only if rank 0's buckets start without rank 0 calling Step.
func TestBucketsStartDuringTheBackwardPass(t *testing.T) {
	inBothMemories(t, func(t *testing.T, onDevice bool) {
		stepped := make(chan struct{})
		onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
			p := newPlace(onDevice)
			params := []ddp.Param{{Value: p.alloc(100, comm.TypeFloat32)}, {Value: p.alloc(100, comm.TypeFloat32)}}
			r := get(ddp.New(ctx, c, params, ddp.WithBucketBytes(1), ddp.WithStream(uintptr(p.stream))))
			defer r.Close()
			r.Begin(ctx, 1)
			var backward sync.WaitGroup
			for i := range params {
				backward.Go(func() { r.Ready(i) })
			}
			if backward.Wait(); c.Rank() == 0 {
				select {
				case <-stepped:
				case <-ctx.Done():
				}
			}
			err := r.Step(ctx, noUpdate)
			if c.Rank() == 1 {
				close(stepped)
			}
			return errors.Join(err, r.Finish(ctx))
		})
	})
}

func TestAveragesWaitForTheCallersStream(t *testing.T) {
	inDeviceMemory(t)
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		p := newPlace(true)
		late, flag := p.alloc(1, comm.TypeFloat32), get(comm.Alloc[uint32](c, 1024))
		p.write(late, encode(comm.TypeFloat32, []float64{float64(1 + 2*c.Rank())}))
		gate := get(p.gpu.Pin(comm.Slice(flag).Bytes()))
		r := get(ddp.New(ctx, c, []ddp.Param{{Value: p.alloc(1, comm.TypeFloat32)}}, ddp.WithStream(uintptr(p.stream))))
		defer r.Close()
		r.Begin(ctx, 1)
		must(r.Step(ctx, noUpdate)) // makes the links

		r.Begin(ctx, 1)
		must(p.gpu.Batch(p.stream, []cuda.StreamOp{cuda.WaitAtLeast32(gate, 1)}))
		must(p.gpu.CopyAsync(cuda.Ptr(r.Grad(0).Pointer()), cuda.Ptr(late.Pointer()), 4, p.stream))
		time.AfterFunc(100*time.Millisecond, func() { flag[0] = 1 })
		r.Ready(0)
		err := r.Step(ctx, noUpdate)
		if got := decode(comm.TypeFloat32, p.read(r.Grad(0))); err == nil && got[0] != 2 {
			err = fmt.Errorf("the mean of 1 and 3 is %v", got)
		}
		return errors.Join(err, r.Finish(ctx))
	})
}
