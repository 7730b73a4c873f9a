package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/nvml"
)

type topoFlags struct {
	file, gpus string
	nodes      int
	dot, json  bool
}

func newTopoCommand() *cobra.Command {
	var flags topoFlags
	cmd := &cobra.Command{
		Use:   "topo [--file F] [--nodes N] [--gpus LIST] [--dot | --json]",
		Short: "Show a machine's links, its rings and trees, and what limits them",
		Long: `Show a machine's hardware, the rings and trees that goccl builds on it, the
predicted bus bandwidth, the algorithm for each size and the link that limits it.

Without --file it describes this machine, merged with NCCL_TOPO_FILE, and
saves it in NCCL_TOPO_DUMP_FILE if that is set. Settings such as NCCL_P2P_LEVEL
and NCCL_ALGO apply as they do to a job. Nothing is measured: every time and
bandwidth is a prediction.`,
		Example: `  goccl topo
  goccl topo --file cluster.xml --nodes 16 --gpus 0-3
  goccl topo --file cluster.xml --dot | dot -Tsvg > cluster.svg`,
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			devs, err := flags.check(cmd, args)
			if err != nil {
				return usageError(cmd, err)
			}
			return flags.run(cmd.OutOrStdout(), devs)
		},
	}
	cmd.Flags().StringVar(&flags.file, "file", "", "describe the machine of this NCCL topology `file`, not this one")
	cmd.Flags().IntVar(&flags.nodes, "nodes", 1, "plan for `N` such hosts")
	cmd.Flags().StringVar(&flags.gpus, "gpus", "", "use only the GPUs in this `list`, such as 0,1,4-7")
	cmd.Flags().BoolVar(&flags.dot, "dot", false, "draw the machine for Graphviz")
	cmd.Flags().BoolVar(&flags.json, "json", false, "print JSON")
	_ = cmd.MarkFlagFilename("file", "xml") // the flag exists
	return cmd
}

// check returns the GPUs asked for, or nil for all.
func (f *topoFlags) check(cmd *cobra.Command, args []string) ([]int, error) {
	switch {
	case len(args) > 0:
		return nil, fmt.Errorf("unexpected argument %q: a topology file goes after --file", args[0])
	case f.dot && f.json:
		return nil, errors.New("give --dot or --json, not both")
	case f.nodes < 1 || f.nodes > planner.MaxImagined:
		return nil, fmt.Errorf("--nodes must be from 1 to %d, not %d", planner.MaxImagined, f.nodes)
	case f.file == "" && cmd.Flags().Changed("file"):
		return nil, errors.New("--file is empty")
	case !cmd.Flags().Changed("gpus"):
		return nil, nil
	}
	return parseGPUList(f.gpus)
}

func parseGPUList(list string) ([]int, error) {
	var devs []int
	for item := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 31)
		last, lastErr := strconv.ParseUint(to, 10, 31)
		if firstErr != nil || lastErr != nil || last < first {
			return nil, fmt.Errorf("--gpus: %q is neither a GPU's number nor a range such as 4-7", item)
		}
		if len(devs)+int(last-first) >= topo.MaxGPUs {
			return nil, fmt.Errorf("--gpus lists more than the limit of %d", topo.MaxGPUs)
		}
		for dev := first; dev <= last; dev++ {
			devs = append(devs, int(dev))
		}
	}
	if devs == nil {
		return nil, errors.New("--gpus lists no GPU")
	}
	return devs, nil
}

func (f *topoFlags) run(out io.Writer, devs []int) error {
	cfg, err := config.Load()
	if err != nil {
		return err
	}
	file := cmp.Or(f.file, cfg.TopoOverlay)
	m, err := findMachine(file, planner.TopoOptions(cfg))
	if err != nil {
		return err
	}
	if file == "" && cfg.TopoDumpFile != "" {
		if err := os.WriteFile(cfg.TopoDumpFile, m.XML(), 0o666); err != nil {
			return fmt.Errorf("NCCL_TOPO_DUMP_FILE: %w", err)
		}
	}
	if f.nodes > 1 && len(m.GPUs) > 0 && len(m.NICs) == 0 {
		return noNIC(cfg)
	}
	if devs != nil {
		if m, err = m.Restrict(devs...); err != nil {
			return fmt.Errorf("--gpus: %w", err)
		}
	}
	r, err := newTopoReport(cmp.Or(file, "this machine"), m, f.nodes, cfg)
	if err != nil {
		return err
	}
	if f.json {
		return writeJSON(out, r)
	}
	render := r.text
	if f.dot {
		render = r.dot
	}
	_, err = io.WriteString(out, render())
	return err
}

func noNIC(cfg *config.Config) error {
	why := cfg.WhyNot(config.IB)
	if cfg.HCAs.Set() && why == "" {
		why = "NCCL_IB_HCA=" + cfg.HCAs.String()
	}
	if cfg.Interfaces.Set() {
		why = strings.TrimSpace(why + " NCCL_SOCKET_IFNAME=" + cfg.Interfaces.String())
	}
	if why == "" {
		return errors.New("--nodes: the machine has no NIC")
	}
	return fmt.Errorf("--nodes: none of the machine's NICs is left by %s", why)
}

func writeJSON[T any](out io.Writer, report T) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(report)
}

func findMachine(file string, opts topo.Options) (*topo.Machine, error) {
	if file != "" {
		return topo.Load(file, opts)
	}
	return detectMachine(opts)
}

func detectMachine(opts topo.Options) (*topo.Machine, error) {
	opts.GPUs = func() ([]topo.GPUInfo, error) {
		gpus, err := nvml.GPUs()
		if len(gpus) == 0 && err == nil { // no driver, or a build without NVML
			return topo.SysfsGPUs("")()
		}
		return gpus, err
	}
	return topo.Detect(opts)
}
