package planner

import (
	"testing"

	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/topo/topotest"
)

func TestHierDirectIsOnlyWhereItIsAllowed(t *testing.T) {
	m := fixture(t, topotest.Mesh)
	for _, c := range []struct {
		hosts              int
		algo, hierarchical string
		reproducible, want bool
		t                  kernels.Type
		op                 kernels.Op
	}{
		{2, "Direct", "1", false, true, kernels.Float16, kernels.Avg},
		{3, "Direct", "1", false, true, kernels.BFloat16, kernels.Sum},
		{3, "Direct", "1", false, false, kernels.Float16, kernels.Avg},
		{2, "Direct", "1", false, false, kernels.Float8E4M3, kernels.Sum},
		{2, "Direct", "1", false, false, kernels.Float32, kernels.Sum},
		{2, "Direct", "1", true, false, kernels.BFloat16, kernels.Sum},
		{2, "Direct", "0", false, false, kernels.BFloat16, kernels.Sum},
		{2, "Ring", "1", false, false, kernels.BFloat16, kernels.Sum},
		{joinedHosts + 1, "Direct", "1", false, false, kernels.BFloat16, kernels.Sum},
	} {
		model := imagine(t, m, c.hosts, map[string]string{"NCCL_ALGO": c.algo, "GOCCL_HIERARCHICAL": c.hierarchical}).Sockets.model
		model.Reproducible = c.reproducible
		name := newPlanner(model).Choose(&Request{Count: 1 << 24, Type: c.t, Op: c.op}).Option.Name
		if (name == "HierDirect") != c.want {
			t.Errorf("%+v runs %s", c, name)
		}
	}
}
