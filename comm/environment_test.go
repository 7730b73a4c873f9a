package comm_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/comm"
)

// setenv takes settings as a shell does.
func setenv(t *testing.T, assignments string) {
	for assignment := range strings.FieldsSeq(assignments) {
		name, value, _ := strings.Cut(assignment, "=")
		t.Setenv(name, value)
	}
}

func TestEnvironmentForcesTransportAndAlgorithm(t *testing.T) {
	for _, test := range []struct{ env, via, algorithm string }{
		{"NCCL_ALGO=Ring", "via P2P", "Ring"},
		{"NCCL_P2P_DISABLE=1 NCCL_ALGO=tree", "via SHM", "Tree"},
		{"NCCL_SHM_DISABLE=1 NCCL_ALGO=Direct", "via P2P", "Shot"},
		{"NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_NET=Socket", "via NET/Socket", ""},
		{"NCCL_P2P_DISABLE=1 GOCCL_P2P_DISABLE=0", "via P2P", ""},
		{"GOCCL_TRANSPORT=shm", "via SHM", ""},
		{"GOCCL_TRANSPORT=ib,tcp", "via NET/Socket", ""},
		{"NCCL_DEBUG=WARN", "", ""},
	} {
		t.Run(test.env, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "log")
			t.Setenv("NCCL_DEBUG_FILE", path)
			setenv(t, "NCCL_DEBUG=INFO "+test.env)
			ctx, comms := local(t, 2)
			together(t, comms, func(c *comm.Comm) error {
				data := []int{1}
				err := c.AllReduce(ctx, comm.Slice(data), comm.Slice(data), comm.Sum)
				if route, _ := c.Explain(comm.AllReduce(comm.Slice(data), comm.Slice(data), comm.Sum)); data[0] != 2 || !strings.Contains(route.Algorithm, test.algorithm) {
					err = errors.Join(err, fmt.Errorf("%v gave %v", route, data))
				}
				return err
			})
			log, err := os.ReadFile(path)
			if text := string(log); err != nil || test.via == "" && text != "" || test.via != "" && strings.Count(text, test.via) != 2 {
				t.Errorf("want %q for each end of the link, got %v\n%s", test.via, err, log)
			}
		})
	}
}

func TestForcedTransportFailsWithTheReason(t *testing.T) {
	for env, reasons := range map[string][]string{
		"GOCCL_TRANSPORT=ib NCCL_IB_HCA=none":                                {"ib: ruled out by", "ruled out by GOCCL_TRANSPORT"},
		"NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_NET=IB NCCL_IB_HCA=none": {"ib: ruled out by", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_NET"},
	} {
		t.Run(env, func(t *testing.T) {
			setenv(t, env)
			ctx, comms := local(t, 2)
			together(t, comms, func(c *comm.Comm) error {
				b := comm.Slice([]int{1})
				return says(c.AllReduce(ctx, b, b, comm.Sum), reasons...)
			})
		})
	}
}

func TestMalformedSettingIsNamed(t *testing.T) {
	for _, env := range []string{"GOCCL_TRANSPORT=pigeon", "NCCL_ALGO=Rign", "NCCL_P2P_DISABLE=maybe", "NCCL_DEBUG=LOUD", "NCCL_COMM_ID=localhost:x"} {
		t.Run(env, func(t *testing.T) {
			setenv(t, env)
			if err := says(second(comm.InitAll(t.Context(), 2)), strings.Split(env, "=")...); err != nil {
				t.Error(err)
			}
		})
	}
}

// rejoin makes a second job under one real variable, and returns how a call travels.
func (r *rank) rejoin(name, value string) ([]string, error) {
	id, err := comm.NewID()
	text, textErr := id.MarshalText()
	if r.Rank() != 0 {
		clear(text)
	}
	err = errors.Join(err, textErr, r.AllReduce(r.ctx, comm.Slice(text), comm.Slice(text), comm.Max), id.UnmarshalText(text), os.Setenv(name, value))
	if err != nil {
		return nil, err
	}
	c, err := comm.InitRank(r.ctx, id, r.Rank(), r.Size())
	if err = errors.Join(err, os.Unsetenv(name)); err != nil {
		return nil, err
	}
	defer c.Close()
	b := comm.Slice([]int{1})
	if err := c.AllReduce(r.ctx, b, b, comm.Sum); err != nil {
		return nil, err
	}
	route, err := c.Explain(comm.AllReduce(b, b, comm.Sum))
	return route.Transports, err
}

var forcedProcesses = scenario("forced processes", func(r *rank) error {
	for _, test := range [][2]string{{"same", "shm"}, {fmt.Sprint("host ", r.Rank()), "tcp"}} {
		if used, err := r.rejoin("NCCL_HOSTID", test[0]); err != nil || !slices.Equal(used, test[1:]) {
			return fmt.Errorf("NCCL_HOSTID=%s used %v: %w", test[0], used, err)
		}
	}
	return says(second(r.rejoin("GOCCL_TRANSPORT", "p2p")), "only within a process", "ruled out by GOCCL_TRANSPORT")
})

func TestEnvironmentAcrossProcesses(t *testing.T) {
	asProcesses(t, 2, nil, job{Scenario: forcedProcesses, Ranks: 2})
}
