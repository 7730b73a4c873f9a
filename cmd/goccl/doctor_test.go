package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/doctor"
	"github.com/goccl/goccl/internal/netlab"
)

func TestDoctorNamesTheSlowHost(t *testing.T) {
	lab, err := netlab.New(t.Context(), 3)
	if errors.Is(err, netlab.ErrUnavailable) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	defer lab.Close()
	// The others are slow enough for a loaded machine to fill them.
	if err = lab.Shape(t.Context(), 100); err == nil {
		_, err = lab.Switch.Run(t.Context(), "tc qdisc replace dev port2 root tbf rate 12mbit burst 16kb latency 200ms")
	}
	if err != nil {
		t.Fatal(err)
	}
	var ranks errgroup.Group
	var out bytes.Buffer
	for rank, host := range lab.Hosts {
		cmd := host.Command(t.Context(), "goccl", "doctor", "--json")
		cmd.Env = append(cmd.Env, fmt.Sprint("RANK=", rank), "WORLD_SIZE=3", "MASTER_ADDR=host0", "MASTER_PORT=29500",
			"GOCCL_TOKEN=the secret of this test alone", "CUDA_VISIBLE_DEVICES=", "NCCL_IB_DISABLE=1")
		if cmd.Stderr = os.Stderr; rank == 0 {
			cmd.Stdout = &out
		}
		ranks.Go(func() error {
			if err := cmd.Run(); (err != nil) != (rank == 0) {
				return fmt.Errorf("rank %d ended with %v", rank, cmd.ProcessState)
			}
			return nil
		})
	}
	var r doctor.Report
	if err := errors.Join(ranks.Wait(), json.Unmarshal(out.Bytes(), &r)); err != nil {
		t.Fatal(err, &out)
	}
	t.Log("\n" + r.Text())
	for _, l := range r.Links {
		if l.Slow != (l.To == 2) || l.Transport != "tcp" || l.Slow && l.GBps > 0.0016 {
			t.Errorf("%+v", l)
		}
	}
	if len(r.Links) != 6 || !slices.ContainsFunc(r.Findings, func(f doctor.Finding) bool {
		return f.Level == doctor.Fault && strings.HasPrefix(f.Text, "every link to host2 is slow")
	}) {
		t.Error("host2 is not named")
	}
}
