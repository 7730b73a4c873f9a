package ib_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/topo/topotest"
)

// newJobFor is newJob, with two NICs beside the emulator's GPU if the memory lies there.
func newJobFor(t *testing.T, kind string, size int, settings ...string) *job {
	if guesttest.Require(t); !onHost(kind) {
		cudatest.Require(t)
		// Under the race detector this takes the guest most of a job's patience.
		if _, err := gpu.Image(); err != nil {
			t.Fatal(err)
		}
		settings = append(settings, "NCCL_IB_HCA=rxe0,rxe1", "NCCL_MAX_CTAS=2", "NCCL_TOPO_FILE="+topotest.File(t, guesttest.Hardware("rxe0", "rxe1")))
	}
	return newJob(t, size, settings...)
}

// spared closes the job, and checks whether messages left and arrived without a copy.
func (j *job) spared(lent, landed bool) {
	j.Helper()
	j.each((*comm.Comm).Close)
	for counter, want := range map[string]bool{"lent": lent, "landed": landed} {
		if got := regexp.MustCompile(counter + `=[1-9]`).MatchString(j.log.String()); got != want {
			j.Errorf("some messages are %s: %v\n%s", counter, got, &j.log)
		}
	}
}

func TestRDMAJobCopiesOnlyWhatItMust(t *testing.T) {
	for _, test := range []struct {
		kind, setting, places string
		lent, landed          bool
	}{
		{"plain", "NCCL_ALGO=Ring", `"into host memory"`, false, false},
		{"Alloc", "NCCL_ALGO=Ring", `"into host memory"`, true, true},
		{"device", "NCCL_NET_GDR_READ=1", `"into the GPU" reads="from the GPU"`, false, false},
		{"Register", "NCCL_NET_GDR_LEVEL=PIX", `"into the GPU" reads="from the GPU"`, true, true},
		{"AllocDevice", "NCCL_NET_GDR_READ=0", `"into the GPU" reads="from host memory"`, false, true},
	} {
		t.Run(test.kind, func(t *testing.T) {
			j := newJobFor(t, test.kind, 2, "NCCL_ALGO=Ring", test.setting)
			j.sums(test.kind, nil)
			if j.spared(test.lent, test.landed); len(j.log.Lines(test.places)) == 0 {
				t.Errorf("want links that write %s, got\n%s", test.places, &j.log)
			}
		})
	}
}

func TestRDMAJobOnTheGPUSurvivesACut(t *testing.T) {
	for _, test := range []struct {
		kind, level, carryOn string
		cuts                 int
		direct               bool
	}{
		{"AllocDevice", "LOC", "over rxe1", 1, false},
		{"device", "PIX", "over rxe1", 1, false},
		{"AllocDevice", "PIX", "over rxe1", 1, true},
		{"Register", "PIX", "over tcp", 2, true},
	} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			j := newJobFor(t, test.kind, 2, "NCCL_ALGO=Ring", "NCCL_NET_GDR_LEVEL="+test.level)
			j.sums(test.kind, func() {
				for device := range test.cuts {
					guesttest.Unplug(t, device)
				}
			})
			if j.spared(test.direct, test.direct); len(j.log.Lines(test.carryOn)) == 0 {
				t.Errorf("want a move %s, got\n%s", test.carryOn, &j.log)
			}
		})
	}
}

// Equal transfers have equal signatures, yet each must land in its own buffer. The last
// is longer than the inbox, so its end leaves after Recv has begun, whatever the timing.
func TestRDMATransfersGoWithoutACopy(t *testing.T) {
	bounds := []int{0, 50_000, 100_000, 150_000, 200_000, 1_200_000}
	for _, kind := range []string{"Alloc", "AllocDevice"} {
		t.Run(kind, func(t *testing.T) {
			j := newJobFor(t, kind, 2)
			sent := series(slices.Max(bounds), func(i int) int32 { return int32(i + 1) })
			j.each(func(c *comm.Comm) error {
				return with(c, kind, len(sent), func(m *memory) error {
					before := [][]int32{sent, make([]int32, len(sent))}[c.Rank()]
					return m.check(before, sent, func() (err error) {
						for i := 0; i+1 < len(bounds) && err == nil; i++ {
							if part := m.Range(bounds[i], bounds[i+1]); c.Rank() == 1 {
								err = c.Recv(j.ctx, part, 0)
							} else { // late or early, by turns
								time.Sleep(time.Duration(i%2) * 200 * time.Millisecond)
								err = c.Send(j.ctx, part, 1)
							}
						}
						return err
					})
				})
			})
			j.spared(true, true)
		})
	}
}

func TestRDMACancelledRecvTakesItsBufferBack(t *testing.T) {
	const n = 50_000
	j := newJobFor(t, "AllocDevice", 2)
	j.each(func(c *comm.Comm) error {
		return with(c, "AllocDevice", n, func(m *memory) error {
			transfer := []func(context.Context, comm.Buffer, int) error{c.Send, c.Recv}[c.Rank()]
			if err := transfer(j.ctx, m.Buffer, 1-c.Rank()); err != nil || c.Rank() == 0 {
				return err
			}
			ctx, cancel := context.WithTimeout(j.ctx, time.Second)
			defer cancel()
			if err := transfer(ctx, m.Buffer, 0); !errors.Is(err, context.DeadlineExceeded) {
				return fmt.Errorf("want the context's error, got %w", err)
			}
			return nil
		})
	})
	if len(j.log.Lines("died")) > 0 {
		t.Errorf("a link that was withdrawn counts as dead:\n%s", &j.log)
	}
}
