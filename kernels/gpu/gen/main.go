// Command gen compiles the device engine with nvcc and stamps the result.
package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"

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
		"-Xfatbin=-compress-all", "-gencode=arch=compute_90,code=compute_90", "-o", "kernels.fatbin", "allreduce.cu",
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
	// nvcc's own stronger compression would need a newer driver.
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	_, err = writer.Write(image)
	if err = errors.Join(err, writer.Close()); err != nil {
		return err
	}
	stamp, err := gpu.Stamp(packed.Bytes())
	if err != nil {
		return err
	}
	return errors.Join(os.Remove("kernels.fatbin"),
		os.WriteFile("kernels.fatbin.gz", packed.Bytes(), 0o644), os.WriteFile("kernels.stamp", []byte(stamp), 0o644))
}
