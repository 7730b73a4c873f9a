package harness

import (
	"context"
	"fmt"
	"os"
	"strings"
)

// Peaks returns the most bytes that any rank's process has had resident, and the most that are in
// use on any rank's device, by whatever program. All ranks call it together.
func (r *Rank) Peaks(ctx context.Context) (host, device float64, err error) {
	// Unlike getrusage's figure, this one leaves out the parent process.
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, 0, err
	}
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	if _, err := fmt.Sscanf(rest, "%g kB", &host); err != nil {
		return 0, 0, fmt.Errorf("reading VmHWM in /proc/self/status: %w", err)
	}
	peaks := []float64{host * 1024, 0}
	if r.gpu != nil {
		free, total, err := r.gpu.MemInfo()
		if err != nil {
			return 0, 0, err
		}
		peaks[1] = float64(total - free)
	}
	err = r.keepGreatest(ctx, peaks)
	return peaks[0], peaks[1], err
}
