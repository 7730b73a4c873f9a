package config

import (
	"strings"
	"testing"
)

func TestRDMASettings(t *testing.T) {
	for line, change := range map[string]func(*RDMA){
		"NCCL_IB_GID_INDEX=3":            func(r *RDMA) { r.GIDIndex = 3 },
		"NCCL_IB_GID_INDEX=-1":           func(*RDMA) {},
		"NCCL_IB_TIMEOUT=22":             func(r *RDMA) { r.Timeout = 22 },
		"NCCL_IB_TIMEOUT=32":             func(r *RDMA) { r.Timeout = 0 },
		"NCCL_IB_RETRY_CNT=0":            func(r *RDMA) { r.Retries = 0 },
		"NCCL_IB_RETRY_CNT=13":           func(*RDMA) {},
		"NCCL_IB_TC=0x6a":                func(r *RDMA) { r.TrafficClass = 106 },
		"NCCL_IB_TC=-1":                  func(*RDMA) {},
		"NCCL_IB_SL=5":                   func(r *RDMA) { r.ServiceLevel = 5 },
		"NCCL_IB_PKEY=1":                 func(r *RDMA) { r.PKeyIndex = 1 },
		"GOCCL_IB_QPS_PER_CONNECTION=4":  func(r *RDMA) { r.QPs = 4 },
		"NCCL_IB_QPS_PER_CONNECTION=0":   nil,
		"NCCL_IB_QPS_PER_CONNECTION=129": nil,
		"NCCL_IB_SL=16":                  nil,
		"NCCL_IB_GID_INDEX=auto":         nil,
	} {
		name, value, _ := strings.Cut(line, "=")
		c, err := Parse(func(asked string) (string, bool) { return map[string]string{name: value}[asked], asked == name })
		if change == nil {
			if err == nil || !strings.Contains(err.Error(), name) {
				t.Errorf("%s gives the error %v", line, err)
			}
			continue
		}
		want := defaultRDMA
		if change(&want); err != nil || c.RDMA != want {
			t.Errorf("%s gives %v and %v, want %+v", line, c, err, want)
		}
	}
}
