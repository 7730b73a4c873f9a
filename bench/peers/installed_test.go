//go:build slow

package main

import (
	"os"
	"strings"
	"testing"
)

func withInstalledPeers(t *testing.T, args string) (status int, output string) {
	t.Helper()
	if os.Getenv("GOCCL_PEERS") == "" {
		t.Skip("GOCCL_PEERS names no installed peers")
	}
	var out strings.Builder
	return run(strings.Fields("-b 1K -e 1K --rounds 1 --effort 0.002 "+args), &out, &out), out.String()
}

// Every driver validates each call that it times.
func TestInstalledPeers(t *testing.T) {
	for _, transport := range []string{"shm", "tcp"} {
		status, output := withInstalledPeers(t, "--collective all --ranks 3 -d float32,bfloat16,float16,int64 --transport "+transport)
		if status != 0 || !strings.Contains(output, "against fastest peer") {
			t.Errorf("%s: status %d\n%s", transport, status, output)
		}
	}
}

func TestUCCMustBeInUse(t *testing.T) {
	if status, output := withInstalledPeers(t, "--peers openmpi-ucc"); status != 0 || !strings.Contains(output, "with UCC") {
		t.Errorf("status %d\n%s", status, output)
	}
	t.Setenv("OMPI_MCA_coll_ucc_priority", "0")
	if status, output := withInstalledPeers(t, "--peers openmpi-ucc"); status == 0 || !strings.Contains(output, "did not use it") {
		t.Errorf("with UCC outranked: status %d\n%s", status, output)
	}
}
