package comm_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/x448/float16"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/kernels"
)

// call is an AllReduce whose inputs every rank can work out.
type call struct {
	dataType comm.DataType
	op       comm.Op
	count    int
	seed     uint64
	// anyBits allows inputs whose result depends on the order of the reduction.
	anyBits bool
}

func (c call) String() string { return fmt.Sprintf("%v of %d %v", c.op, c.count, c.dataType) }

func appendFloat(data []byte, t comm.DataType, v float64) []byte {
	switch t {
	case comm.TypeFloat8E4M3, comm.TypeFloat8E5M2:
		narrow, single := []byte{0}, appendFloat(nil, comm.TypeFloat32, v)
		reducer := kernels.NewReducer(t, comm.Sum, 1)
		reducer.Reduce(&kernels.Pass{Dsts: [][]byte{narrow}, Srcs: [][]byte{single}, Count: 1, Wide: 1})
		return append(data, narrow...)
	case comm.TypeFloat16:
		return binary.LittleEndian.AppendUint16(data, float16.Fromfloat32(float32(v)).Bits())
	case comm.TypeBFloat16:
		return binary.LittleEndian.AppendUint16(data, uint16(math.Float32bits(float32(v))>>16))
	case comm.TypeFloat32:
		return binary.LittleEndian.AppendUint32(data, math.Float32bits(float32(v)))
	}
	return binary.LittleEndian.AppendUint64(data, math.Float64bits(v))
}

// reductions returns a call for every type and every op that supports it.
func reductions(factor float64) (calls []call) {
	for _, t := range kernels.Types() {
		for _, op := range kernels.Ops() {
			if op == comm.Scaled {
				op = comm.ScaledSum(factor)
			}
			if kernels.Supports(t, op) {
				calls = append(calls, call{dataType: t, op: op})
			}
		}
	}
	return calls
}

// period is a prime, so that an element in the wrong place shows.
const period = 1021

// pattern returns the elements that a rank's input repeats.
func (c call) pattern(rank int) []byte {
	random := rand.New(rand.NewPCG(c.seed, uint64(rank)))
	var data []byte
	for len(data) < period*c.dataType.Size() {
		switch {
		case c.anyBits || !c.dataType.Float() || c.op == comm.Min || c.op == comm.Max:
			data = append(data, byte(random.Uint32()))
		case c.op == comm.Prod:
			data = appendFloat(data, c.dataType, []float64{-2, -1, -0.5, 0.5, 1, 2}[random.IntN(6)])
		default: // exact in float32, but not in 16 bits
			data = appendFloat(data, c.dataType, float64(random.IntN(511)-255))
		}
	}
	return data
}

func (c call) repeat(pattern []byte) []byte {
	return bytes.Repeat(pattern, c.count/period+1)[:c.count*c.dataType.Size()]
}

func (c call) input(rank int) []byte { return c.repeat(c.pattern(rank)) }

// result is the reduction in rank order, in one pass.
func (c call) result(ranks int) []byte {
	if ranks == 1 && c.op.Kind() != comm.Scaled {
		return c.input(0)
	}
	pass := kernels.Pass{Dsts: [][]byte{make([]byte, period*c.dataType.Size())}, Count: period}
	for rank := range ranks {
		pass.Srcs = append(pass.Srcs, c.pattern(rank))
	}
	reducer := kernels.NewReducer(c.dataType, c.op, ranks)
	reducer.Reduce(&pass)
	return c.repeat(pass.Dsts[0])
}

// placement is where and how one rank makes a call.
type placement struct {
	sharedSrc, sharedDst, inPlace, queued bool
	srcSkew, dstSkew                      int // elements
}

const (
	guardBytes = 256
	maxSkew    = 16
)

// roomFor returns the workspace that buffers of the given size need.
func roomFor(bytes int) int { return 2 * (bytes + 2*guardBytes + 8*maxSkew + 127) &^ 255 }

func guarded(data []byte) []byte {
	guard := bytes.Repeat([]byte{0xa5}, guardBytes)
	return slices.Concat(guard, data, guard)
}

// check makes a call, and compares dst, src and the bytes round both.
func (r *rank) check(w *workspace, c call, p placement) error {
	size := c.dataType.Size()
	input := guarded(c.input(r.Rank()))
	src, srcAt := w.pick(p.sharedSrc), p.srcSkew*size
	dst, dstAt := w.pick(p.sharedDst), roomFor(c.count*size)/2+p.dstSkew*size
	if p.inPlace {
		dst, dstAt = src, srcAt
	}
	err := errors.Join(dst.write(dstAt, bytes.Repeat([]byte{0xa5}, len(input))), src.write(srcAt, input))
	if err != nil {
		return err
	}
	to, from := dst.buffer(dstAt+guardBytes, c.count, c.dataType), src.buffer(srcAt+guardBytes, c.count, c.dataType)
	if p.queued && r.Device {
		q := r.Stream(uintptr(w.stream))
		err = errors.Join(q.Enqueue(r.ctx, comm.AllReduce(to, from, c.op)), q.Wait(r.ctx))
	} else {
		err = r.AllReduce(r.ctx, to, from, c.op)
	}
	if err == nil {
		err = dst.expect("dst", dstAt, guarded(r.expected(c)))
	}
	if err == nil && !p.inPlace {
		err = src.expect("src", srcAt, input)
	}
	if err != nil {
		return fmt.Errorf("%v, %+v: %w", c, p, err)
	}
	return nil
}

func randomPlacement(random *rand.Rand, style int) placement {
	coin := func() bool { return random.IntN(2) == 0 }
	p := placement{sharedSrc: coin(), sharedDst: coin(), inPlace: coin(), queued: coin()}
	switch style {
	case 0: // every buffer exposed and aligned
		p.sharedSrc, p.sharedDst = true, true
	case 1:
		p.srcSkew, p.dstSkew = 3, 3
	case 2:
		p.srcSkew, p.dstSkew = random.IntN(maxSkew), random.IntN(maxSkew)
	}
	return p
}

func (r *rank) inRankOrder() bool {
	return slices.Contains([]string{"Direct", "OneShot", "TwoShot"}, r.Env["NCCL_ALGO"])
}

var randomCalls = scenario("random calls", func(r *rank) error {
	const calls, longest = 24, 3 << 20
	agreed, own := rand.New(rand.NewPCG(r.Seed, 0)), rand.New(rand.NewPCG(r.Seed, 1+uint64(r.Rank())))
	return r.with(roomFor(longest), func(w *workspace) error {
		for i := range calls {
			all := reductions(agreed.NormFloat64())
			c := all[agreed.IntN(len(all))]
			c.count, c.seed, c.anyBits = i, agreed.Uint64(), r.inRankOrder() && !r.mayJoin(c)
			if i == calls-1 {
				c.count = longest/c.dataType.Size() - 1
			} else if i > 2 {
				c.count = int(math.Exp2(agreed.Float64() * 16))
			}
			if err := r.check(w, c, randomPlacement(own, agreed.IntN(4))); err != nil {
				return err
			}
		}
		return nil
	})
})

var everyReduction = scenario("every reduction", func(r *rank) error {
	const count = 4099
	own := rand.New(rand.NewPCG(r.Seed, uint64(r.Rank())))
	return r.with(roomFor(8*count), func(w *workspace) error {
		for _, c := range reductions(-0.3) {
			c.count, c.seed, c.anyBits = count, r.Seed, r.inRankOrder()
			for style := range 3 {
				if err := r.check(w, c, randomPlacement(own, style)); err != nil {
					return err
				}
			}
		}
		return nil
	})
})

var algorithms = []string{"OneShot", "TwoShot", "Ring", "Tree"}

// matrix returns a job for each algorithm over each transport.
func matrix(name string, device bool, ranks int, transports ...string) []job {
	var jobs []job
	for _, transport := range transports {
		for _, algorithm := range algorithms {
			env := settings{"GOCCL_TRANSPORT": transport, "NCCL_ALGO": algorithm}
			jobs = append(jobs, job{Scenario: name, Ranks: ranks, Device: device, Env: env, Want: transport, Seed: uint64(100 * ranks)})
		}
	}
	return jobs
}

func eachMemory(t *testing.T, test func(t *testing.T, device bool)) {
	t.Run("host", func(t *testing.T) { test(t, false) })
	t.Run("device", func(t *testing.T) { test(t, true) })
}

func TestAlgorithmsAndTransportsAsGoroutines(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for _, ranks := range []int{2, 5} {
			asGoroutines(t, matrix(randomCalls, device, ranks, "p2p", "shm", "tcp")...)
		}
	})
}

func TestAlgorithmsAndTransportsAsProcesses(t *testing.T) {
	t.Run("host", func(t *testing.T) {
		asProcesses(t, 3, nil, matrix(randomCalls, false, 3, "shm", "tcp")...)
	})
	// A real GPU ignores the variable, and runs under MPS if its daemon does.
	t.Run("device", func(t *testing.T) {
		asProcesses(t, 3, nil, matrix(randomCalls, true, 3, "p2p", "shm", "tcp")...)
	})
	t.Run("emulated GPU each", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, 3, []string{"GOCCL_TEST_GPUS=3"}, matrix(randomCalls, true, 3, "p2p", "shm", "tcp")...)
	})
}

// onEmulator skips a test of hardware that the real GPU is not.
func onEmulator(t *testing.T) {
	if !cudatest.Require(t) {
		t.Skip("needs the emulator's GPUs; this machine's own are in use")
	}
}

func TestEveryReduction(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for _, protocol := range []string{"LL", "Simple"} {
			jobs := matrix(everyReduction, device, 3, "p2p")
			for i := range jobs {
				jobs[i].Env["NCCL_PROTO"] = protocol
			}
			if asGoroutines(t, jobs...); !device {
				break
			}
		}
	})
}

// The calls differ in nothing but the factor.
var scaledSums = scenario("scaled sums", func(r *rank) error {
	const longest = 70_001
	return r.with(roomFor(8*longest), func(w *workspace) error {
		for _, t := range []comm.DataType{comm.TypeFloat8E4M3, comm.TypeBFloat16, comm.TypeFloat64} {
			for _, count := range []int{5, longest} {
				for i, factor := range []float64{0.1, math.Nextafter(0.1, 1), 0, -3} {
					c := call{dataType: t, op: comm.ScaledSum(factor), count: count, seed: r.Seed}
					if err := r.check(w, c, placement{inPlace: i%2 == 0}); err != nil {
						return err
					}
				}
			}
		}
		return nil
	})
})

func TestEachCallHasItsOwnFactor(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asGoroutines(t, job{Scenario: scaledSums, Ranks: 1, Device: device}, job{Scenario: scaledSums, Ranks: 2, Device: device})
	})
}

func TestRankCounts(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		counts := []int{1, 2, 3, 4, 7, 8, 13}
		if !device {
			counts = append(counts, 33)
		}
		for _, ranks := range counts {
			asGoroutines(t, job{Scenario: randomCalls, Ranks: ranks, Device: device, Seed: uint64(ranks)})
		}
	})
}

// Ranks 0, 2 and 4 share a process, and 4 and 5 are on a host of their own.
func TestOneJobMixesTransports(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		away := settings{"NCCL_HOSTID": "away"}
		rankEnv := map[int]settings{1: {"NCCL_P2P_DISABLE": "1"}, 4: away, 5: away}
		var jobs []job
		for _, algorithm := range append(algorithms, "") {
			jobs = append(jobs, job{Scenario: randomCalls, Ranks: 6, Device: device, Env: settings{"NCCL_ALGO": algorithm}, RankEnv: rankEnv})
		}
		jobs[1].Want = "p2p,shm,tcp"
		asProcesses(t, 2, []string{"GOCCL_TEST_MPS=1"}, jobs...)
	})
}

var promisedNumbers = scenario("promised numbers", func(r *rank) error {
	float := func(t comm.DataType, v float64) []byte { return appendFloat(nil, t, v) }
	int32Bytes := func(v int32) []byte { return binary.LittleEndian.AppendUint32(nil, uint32(v)) }
	const half, brain, e4m3, e5m2 = comm.TypeFloat16, comm.TypeBFloat16, comm.TypeFloat8E4M3, comm.TypeFloat8E5M2
	return r.with(64, func(w *workspace) error {
		for _, c := range []struct {
			dataType            comm.DataType
			op                  comm.Op
			first, others, want []byte
		}{
			{brain, comm.Sum, float(brain, 256), float(brain, 1), float(brain, 264)},
			{half, comm.Avg, float(half, 60000), float(half, 60000), float(half, 60000)},
			{brain, comm.Avg, float(brain, 3e38), float(brain, 3e38), float(brain, 3e38)},
			{comm.TypeInt32, comm.Avg, int32Bytes(math.MaxInt32), int32Bytes(math.MaxInt32), int32Bytes(math.MaxInt32)},
			{comm.TypeInt32, comm.Avg, int32Bytes(-18), int32Bytes(-1), int32Bytes(-2)},
			{e4m3, comm.Sum, float(e4m3, 32), float(e4m3, 1), float(e4m3, 40)},
			{e4m3, comm.Sum, float(e4m3, 448), float(e4m3, 448), []byte{0x7e}},
			{e4m3, comm.Avg, float(e4m3, -448), float(e4m3, -448), []byte{0xfe}},
			{e4m3, comm.Min, []byte{0xff}, float(e4m3, -448), []byte{0x7f}},
			{e5m2, comm.Sum, []byte{0xfc}, float(e5m2, 1), []byte{0xfb}},
			{e5m2, comm.Max, []byte{0x7c}, float(e5m2, 1), []byte{0x7c}},
			{half, comm.ScaledSum(0.0625), float(half, 32768), float(half, 32768), float(half, 18432)},
			{comm.TypeInt32, comm.And, int32Bytes(-4), int32Bytes(6), int32Bytes(4)},
			{comm.TypeInt32, comm.Or, int32Bytes(-4), int32Bytes(6), int32Bytes(-2)},
			{comm.TypeInt32, comm.Xor, int32Bytes(-4), int32Bytes(6), int32Bytes(-4)},
			{comm.TypeUint8, comm.Avg, []byte{246}, []byte{255}, []byte{254}},
			{comm.TypeFloat32, comm.Max, float(comm.TypeFloat32, math.NaN()), float(comm.TypeFloat32, 1), int32Bytes(math.MaxInt32)},
		} {
			input := c.others
			if r.Rank() == 0 {
				input = c.first
			}
			b := w.ordinary.buffer(0, 1, c.dataType)
			err := errors.Join(w.ordinary.write(0, input), r.AllReduce(r.ctx, b, b, c.op))
			if err = errors.Join(err, w.ordinary.expect(fmt.Sprint(c.op, " of ", c.dataType), 0, c.want)); err != nil {
				return err
			}
		}
		return nil
	})
})

func TestPromisedNumbers(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) { asGoroutines(t, matrix(promisedNumbers, device, 9, "p2p")...) })
}

var noAllocation = scenario("no allocation", func(r *rank) error {
	return r.with(1<<20, func(w *workspace) (err error) {
		allocations := allocationsOf(func() {
			for _, count := range []int{1, 300, 40_000} {
				for _, m := range []memory{w.ordinary, w.shared} {
					dst, src := m.buffer(0, count, comm.TypeFloat32), m.buffer(1<<19, count, comm.TypeFloat32)
					if failure := r.AllReduce(r.ctx, dst, src, comm.Sum); failure != nil {
						err = failure
					}
				}
			}
		})
		if err == nil && allocations != 0 {
			err = errors.New("allocations per round: " + strconv.Itoa(int(allocations)))
		}
		return err
	})
})

func TestCallsDoNotAllocate(t *testing.T) {
	asProcesses(t, 2, nil, matrix(noAllocation, false, 2, "shm", "tcp")...)
	t.Run("device", func(t *testing.T) {
		asProcesses(t, 2, []string{"GOCCL_TEST_MPS=1"}, job{Scenario: noAllocation, Ranks: 2, Device: true})
	})
}

func TestDeviceLinksOfSeveralSockets(t *testing.T) {
	env := settings{"GOCCL_TRANSPORT": "tcp", "NCCL_NSOCKS_PERTHREAD": "3"}
	asGoroutines(t, job{Scenario: randomCalls, Ranks: 3, Device: true, Env: env, Want: "tcp"})
}
