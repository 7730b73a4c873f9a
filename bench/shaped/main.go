// Shaped measures AllReduce between network namespaces whose links are limited to a
// line rate, and reports how much of that rate the bus bandwidth is.
//
//	go build -o allreduce_perf ./bench/allreduce_perf
//	go run ./bench/shaped ./allreduce_perf
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/bench/internal/size"
	"github.com/goccl/goccl/internal/netlab"
)

type options struct {
	perf, congestion              string
	hosts                         []int
	types                         []string
	perHost, megabits, iterations int
	size                          size.Bytes
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	if stop(); err != nil && !errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "shaped:", err)
		os.Exit(1)
	}
}

func parse(args []string) (o options, err error) {
	o.size = 32 << 20
	flags := pflag.NewFlagSet("shaped", pflag.ContinueOnError)
	flags.IntSliceVar(&o.hosts, "hosts", []int{4, 8}, "the numbers of hosts to try")
	flags.StringSliceVar(&o.types, "types", []string{"float", "bfloat16"}, "the types to try, as allreduce_perf names them")
	flags.IntVar(&o.perHost, "ranks-per-host", 1, "processes on each host")
	flags.IntVar(&o.megabits, "rate", 1000, "the line rate in Mb/s")
	flags.IntVar(&o.iterations, "iters", 5, "timed calls for each placement")
	flags.StringVar(&o.congestion, "congestion", "cubic", "TCP's congestion control")
	flags.Var(&o.size, "size", "bytes in the buffer; K, M and G are powers of 1024")
	switch err := flags.Parse(args); {
	case err != nil:
		return o, err
	case flags.NArg() != 1:
		return o, errors.New("give the path of allreduce_perf")
	case min(o.perHost, o.megabits, o.iterations) < 1 || slices.ContainsFunc(o.hosts, func(n int) bool { return n < 2 }):
		return o, errors.New("--hosts must be at least 2, and the other numbers at least 1")
	}
	o.perf, err = filepath.Abs(flags.Arg(0))
	return o, err
}

func run(ctx context.Context, args []string, out io.Writer) error {
	o, err := parse(args)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "| Hosts | Ranks | Type | Plan | Bus bandwidth, % of line rate (out of place / in place) | Buffers sent by the busiest host, per call |")
	fmt.Fprintln(out, "|---|---|---|---|---|---|")
	for _, hosts := range o.hosts {
		for _, dataType := range o.types {
			r, err := o.measure(ctx, hosts, dataType)
			if err != nil {
				return fmt.Errorf("%d hosts, %s: %w", hosts, dataType, err)
			}
			percent := func(c cell) float64 { return 100 * c.Bus * 8000 / float64(o.megabits) }
			fmt.Fprintf(out, "| %d | %d | %s | %s | %.1f / %.1f | %.3f |\n",
				hosts, hosts*o.perHost, dataType, r.Algorithm, percent(r.OutOfPlace), percent(r.InPlace), r.buffers)
		}
	}
	return nil
}

// result is a row of allreduce_perf's JSON, and what the links counted.
type result struct {
	OutOfPlace cell `json:"out_of_place"`
	InPlace    cell `json:"in_place"`
	Algorithm  string
	buffers    float64
}

type cell struct {
	Bus float64 `json:"bus_bw"` // GB/s
}

func (o options) measure(ctx context.Context, hosts int, dataType string) (r result, err error) {
	lab, err := netlab.New(ctx, hosts)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, lab.Close()) }()
	if err := errors.Join(lab.Shape(ctx, o.megabits), lab.UseCongestionControl(ctx, o.congestion)); err != nil {
		return r, err
	}
	const path = "/run/report.json" // the lab has a /run of its own
	if err := o.runRanks(ctx, lab, "-d", dataType, "-J", path); err != nil {
		return r, err
	}
	text, err := lab.Switch.Run(ctx, "cat "+path)
	var report struct{ Results []result }
	if err = errors.Join(err, json.Unmarshal([]byte(text), &report)); err != nil || len(report.Results) != 1 {
		return r, errors.Join(errors.New("allreduce_perf did not report one row"), err)
	}
	r = report.Results[0]
	calls := 1 + 2*(1+o.iterations+1) // one to connect; then each placement is warmed up, timed and checked
	for _, h := range lab.Hosts {
		sent, err := h.Sent(ctx)
		if err != nil {
			return r, err
		}
		r.buffers = max(r.buffers, float64(sent)/float64(calls)/float64(o.size))
	}
	return r, nil
}

func (o options) runRanks(ctx context.Context, lab *netlab.Lab, args ...string) error {
	bytesText := strconv.Itoa(int(o.size))
	argv := append([]string{o.perf, "-g", "0", "-a", "3", "-w", "1", "-c", "1", "-n", strconv.Itoa(o.iterations), "-b", bytesText, "-e", bytesText}, args...)
	ranks, token := len(lab.Hosts)*o.perHost, rand.Text()
	group, ctx := errgroup.WithContext(ctx)
	for rank := range ranks {
		cmd := lab.Hosts[rank/o.perHost].Command(ctx, argv...)
		cmd.Env = append(cmd.Env, "NCCL_COMM_ID="+lab.Hosts[0].IPv4+":29500", "GOCCL_TOKEN="+token, fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", ranks))
		group.Go(func() error {
			if out, err := cmd.CombinedOutput(); err != nil {
				return fmt.Errorf("rank %d: %w\n%s", rank, err, bytes.TrimSpace(out))
			}
			return nil
		})
	}
	return group.Wait()
}
