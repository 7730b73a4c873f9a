package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/launch"
	"github.com/goccl/goccl/internal/sysfile"
)

// Run checks the host and, under a launcher, the job's other hosts and the links between
// its ranks. Each step may take up to patience. Only rank 0 gets a report; another rank gets
// an error if it could not do its part.
func (h *Host) Run(ctx context.Context, patience time.Duration) (*Report, error) {
	v := &visit{Host: h, patience: patience}
	if h.ConfigErr != nil { // no job could start
		return v.examine(ctx).report, nil
	}
	place, err := launch.Detect(h.Config)
	if err == nil && place.Size > 1 {
		err = v.consult(ctx)
	}
	if place.Rank != 0 {
		return nil, err
	}
	if v.exam == nil {
		v.examine(ctx)
	}
	r := v.exam.report
	if r.Ranks = max(1, place.Size); err != nil {
		check{r, "job"}.say(Fault, err.Error(),
			"See that the launcher starts `goccl doctor` as every rank, and that the hosts reach each other and share their secret. --timeout allows more time.")
	}
	return r, nil
}

// visit is one rank's part in the checks.
type visit struct {
	*Host
	patience time.Duration
	exam     *exam

	comm     *comm.Comm
	cards    []card // by rank
	warnings warnings
}

// card is what a rank tells the others first.
type card struct {
	Name string
	// Host is equal among ranks that can share memory, and GPUs among those that see the same.
	Host, GPUs string
}

func (v *visit) examine(ctx context.Context) *exam {
	ctx, cancel := v.step(ctx)
	defer cancel()
	v.exam = v.Host.examine(ctx)
	return v.exam
}

func (v *visit) step(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, v.patience)
}

func (v *visit) consult(ctx context.Context) error {
	// We write no file, and want to see what lies beyond a downgrade.
	if err := errors.Join(os.Setenv("GOCCL_TOPO_DUMP_FILE", os.DevNull), os.Setenv("GOCCL_STRICT", "0")); err != nil {
		return err
	}
	joining, cancel := v.step(ctx)
	defer cancel()
	var err error
	if v.comm, err = comm.Init(joining, comm.WithLogger(slog.New(&v.warnings))); err != nil {
		return err
	}
	defer v.comm.Close()
	if v.cards, err = v.share(ctx, v.card()); err != nil {
		return err
	}
	if rank := v.comm.Rank(); slices.Index(v.cards, v.cards[rank]) != rank {
		v.TestGPUs = nil
	}
	if err := v.mergeFindings(ctx, v.examine(ctx).report.Findings, true); err != nil {
		return err
	}
	if err := v.checkLinks(ctx); err != nil {
		return err
	}
	return v.mergeFindings(ctx, v.warnings.findings(), false)
}

func (v *visit) card() card {
	namespace, _ := os.Readlink(v.path("proc/self/ns/net")) // at worst hosts seem one
	host := v.Config.HostID
	if host == "" {
		host = sysfile.Read(v.path("proc/sys/kernel/random/boot_id")) + namespace
	}
	return card{v.Name, host, v.getenv("CUDA_VISIBLE_DEVICES")}
}

// mergeFindings adds every rank's findings to the report, or replaces its own by them.
func (v *visit) mergeFindings(ctx context.Context, ours []Finding, replace bool) error {
	all, err := v.share(ctx, ours)
	if err != nil {
		return err
	}
	r := v.exam.report
	if replace {
		r.Findings, r.Faults, r.Warnings = nil, 0, 0
	}
	several := slices.ContainsFunc(v.cards, func(c card) bool { return c.Host != v.cards[0].Host })
	for rank, findings := range all {
		for _, f := range findings {
			if several {
				f.Hosts = []string{v.cards[rank].Name}
			}
			r.add(f)
		}
	}
	return nil
}

// share returns every rank's value. It outwaits a rank whose own step takes all its time.
func (v *visit) share[T any](ctx context.Context, ours T) ([]T, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*v.patience)
	defer cancel()
	text, err := json.Marshal(ours)
	if err != nil {
		return nil, err
	}
	lengths, total := make([]int, v.comm.Size()), 0
	if err := v.comm.AllGather(ctx, comm.Slice(lengths), comm.Slice([]int{len(text)})); err != nil {
		return nil, err
	}
	for rank, n := range lengths {
		const longest = 16 << 20
		if total += n; n < 0 || n > longest {
			return nil, fmt.Errorf("rank %d does not run goccl doctor", rank)
		}
	}
	texts, values := make([]byte, total), make([]T, len(lengths))
	if err := v.comm.AllGatherV(ctx, comm.Slice(texts), comm.Slice(text), lengths); err != nil {
		return nil, err
	}
	for rank, n := range lengths {
		if err := json.Unmarshal(texts[:n], &values[rank]); err != nil {
			return nil, fmt.Errorf("the message from rank %d: %w", rank, err)
		}
		texts = texts[n:]
	}
	return values, nil
}

func (v *visit) hasGPU() bool {
	if v.TestGPUs != nil {
		return v.exam.gpus != nil
	}
	count, _ := cuda.Count()
	return count > 0
}

// warnings is a slog.Handler that keeps what the library warns of.
type warnings struct {
	mu    sync.Mutex
	found []Finding
}

func (*warnings) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }
func (w *warnings) WithAttrs([]slog.Attr) slog.Handler             { return w }
func (w *warnings) WithGroup(string) slog.Handler                  { return w }

func (w *warnings) Handle(_ context.Context, r slog.Record) error {
	text := r.Message
	for attr := range r.Attrs {
		text += fmt.Sprintf("; %s: %v", attr.Key, attr.Value)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.found = append(w.found, Finding{Level: Warning, Check: "job", Text: text, Remedy: "Jobs give the same warning. See it in docs/troubleshooting.md."})
	return nil
}

func (w *warnings) findings() []Finding {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.found)
}
