package cudatest

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"testing/fstest"
)

// AddKernels is [Require] for a test that has kernels of its own, in NAME.cu, from
// which ptx.sh has made NAME.ptx. Each takes one struct. Child processes inherit
// them, and those that open libcuda.so.1 themselves get the emulator too.
func AddKernels(t *testing.T, name string) {
	t.Helper()
	if !Require(t) {
		return // the binary may have left its sources behind
	}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	source, err := os.ReadFile(name + ".cu")
	check(err)
	ptx, err := os.ReadFile(name + ".ptx")
	if os.IsNotExist(err) || !bytes.Contains(ptx, fmt.Appendf(nil, "%x", sha256.Sum256(source))) {
		t.Fatalf("%s.ptx is stale: run go generate with nvcc on PATH", name)
	}
	header, err := fs.ReadFile(emulatorSource, "emulator/emulated.h")
	check(err)
	driver, err := buildEmulator(Kernels)
	check(err)
	cache, err := cacheDir()
	check(err)
	files := fstest.MapFS{"emulated.h": {Data: header}, "kernels.cc": {Data: adapt(source, ptx)}}
	library, err := compile(cache, files, "*.cc", "-shared", "-DGOCCL_EMULATED", "-include", "emulated.h", "-Wl,--no-as-needed", driver)
	check(err)
	t.Setenv("GOCCL_TEST_KERNELS", library)
	dir := t.TempDir()
	check(os.Symlink(driver, filepath.Join(dir, "libcuda.so.1")))
	t.Setenv("LD_LIBRARY_PATH", dir)
}

// adapt gives each kernel the signature by which the emulator calls it.
func adapt(source, ptx []byte) []byte {
	var before, after []byte
	for _, entry := range regexp.MustCompile(`\.entry (\w+)`).FindAllSubmatch(ptx, -1) {
		before = fmt.Appendf(before, "#define %s %[1]s_kernel\n", entry[1])
		after = fmt.Appendf(after, "#undef %s\nextern \"C\" void %[1]s(const void* p) { call_kernel(%[1]s_kernel, p); }\n", entry[1])
	}
	const call = "template <class A> void call_kernel(void (*kernel)(A), const void* p) { kernel(*(const A*)p); }\n"
	return bytes.Join([][]byte{before, source, []byte(call), after}, nil)
}
