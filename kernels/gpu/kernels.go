// Package gpu holds the device engine: its CUDA source, the compiled image,
// and the layout of the memory that it shares with the host.
//
// After changing the source, run go generate with nvcc 12.8 or 12.9 on PATH.
package gpu

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/goccl/goccl/kernels"
)

//go:generate go run ./gen

// Source is the CUDA C++ source.
//
//go:embed *.cu *.cuh
var Source embed.FS

// Packed is the compressed [Image].
//
//go:embed kernels.fatbin.zst
var Packed []byte

// Image returns a fat binary with machine code for sm_70 to sm_120, and PTX. It is
// read-only, and is kept because each GPU and each probe of one loads it.
func Image() ([]byte, error) { return unpack() }

var unpack = sync.OnceValues(func() ([]byte, error) {
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
	if err != nil {
		return nil, err
	}
	defer decoder.Close()
	return decoder.DecodeAll(Packed, nil)
})

// Threads is the size of a thread block.
const Threads = 512

// KernelName returns the kernel for a reduction that supports t, with messages
// in lines or in bulk.
func KernelName(t kernels.Type, op kernels.Op, lines bool) string {
	protocol, class, element := "bulk", op.Kind().String(), t.String()
	if lines {
		protocol = "lines"
	}
	switch {
	case op == kernels.Min || op == kernels.Max:
		class, element = "extreme", fmt.Sprint("float", 8*t.Size())
	case op == kernels.Avg && t.Float():
		class = "sum"
	case op.Bitwise():
		class = "bitwise"
	}
	switch {
	case !t.Float():
		element = fmt.Sprint("int", 8*t.Size())
	case t.Size() == 1:
		element = "float8"
	}
	return protocol + "_" + class + "_" + element
}

// Stamp ties an image to the source that it was built from.
func Stamp(image []byte) (string, error) {
	source := sha256.New()
	err := fs.WalkDir(Source, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := Source.ReadFile(name)
		fmt.Fprintf(source, "%s %d\n%s", name, len(text), text)
		return err
	})
	return fmt.Sprintf("source %x\nimage %x\n", source.Sum(nil), sha256.Sum256(image)), err
}
