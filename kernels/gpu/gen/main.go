// Command gen compiles the device engine with nvcc and stamps the result.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"

	"github.com/klauspost/compress/zstd"

	"github.com/goccl/goccl/kernels/gpu"
)

// Machine code for sm_X0 also runs on the later minor versions of X. The PTX is
// for GPUs that come after these.
var architectures = []int{70, 80, 90, 100, 120}

func main() {
	if err := generate(); err != nil {
		log.Fatal(err)
	}
}

func generate() error {
	// A fused multiply-add would round differently from the host kernels.
	args := []string{
		"-fatbin", "-std=c++17", "-O3", "-fmad=false", "--threads=0", "-Wno-deprecated-gpu-targets",
		"--no-compress", "-gencode=arch=compute_90,code=compute_90", "-o", "kernels.fatbin", "allreduce.cu",
	}
	for _, sm := range architectures {
		args = append(args, fmt.Sprintf("-gencode=arch=compute_%d,code=sm_%[1]d", sm))
	}
	nvcc := exec.Command("nvcc", args...)
	nvcc.Stdout, nvcc.Stderr = os.Stdout, os.Stderr
	if err := nvcc.Run(); err != nil {
		return fmt.Errorf("nvcc: %w", err)
	}
	image, err := os.ReadFile("kernels.fatbin")
	if err != nil {
		return err
	}
	// The kernels differ little, which nvcc's own compression does not exploit.
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedBestCompression))
	if err != nil {
		return err
	}
	packed := encoder.EncodeAll(image, nil)
	stamp, err := gpu.Stamp(packed)
	if err != nil {
		return err
	}
	return errors.Join(os.Remove("kernels.fatbin"),
		os.WriteFile("kernels.fatbin.zst", packed, 0o644), os.WriteFile("kernels.stamp", []byte(stamp), 0o644))
}
