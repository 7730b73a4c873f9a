package cudatest

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/cuda"
)

//go:embed emulator
var emulatorSource embed.FS

var commonFlags = []string{"-std=c++17", "-O1", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing"}

// buildEmulator returns the path of a driver library that holds the given
// kernels. The driver is cached on its own, as kernels change more often.
func buildEmulator(kernels fs.FS) (string, error) {
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	driver, err := compile(cache, emulatorSource, "emulator/*.cc", "-r", "-nostdlib")
	if err != nil {
		return "", err
	}
	header := filepath.Join(filepath.Dir(driver), "emulator", "emulated.h")
	return compile(cache, kernels, "*.cu", "-shared", "-Wl,-z,defs", "-Wl,-Bsymbolic", "-DGOCCL_EMULATED", "-include", header,
		driver, "-Wl,--no-as-needed", "-ldl", "-x", "c++")
}

// cacheDir returns a directory that only this user can write, since code is
// loaded from it. Child processes inherit the choice.
func cacheDir() (string, error) {
	const variable = "GOCCL_TEST_CACHE"
	dir, err := filepath.Abs(cmp.Or(os.Getenv(variable), filepath.Join(os.TempDir(), fmt.Sprint("goccl-emulator-", os.Geteuid()))))
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return "", err
	}
	if !info.IsDir() || info.Mode()&0o022 != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return "", fmt.Errorf("%s is not a private directory: set %s to one", dir, variable)
	}
	return dir, os.Setenv(variable, dir)
}

// compile runs g++ on the files of source that match pattern, unless the cache
// has the result, and returns its path. A copy of source lies beside it.
func compile(cache string, source fs.FS, pattern string, flags ...string) (string, error) {
	inputs, err := fs.Glob(source, pattern)
	if err != nil {
		return "", err
	}
	args := slices.Concat(commonFlags, flags, inputs)
	key, err := fingerprint(source, args)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, key)
	output := filepath.Join(dir, "built")

	lock, err := os.Create(dir + ".lock")
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", lock.Name(), err)
	}
	if _, err := os.Stat(output); err == nil {
		return output, nil
	}

	compiler, err := exec.LookPath("g++")
	if err != nil {
		return "", fmt.Errorf("%w, and no compiler for the emulator: %w", cuda.ErrNoDriver, err)
	}
	if err := os.RemoveAll(dir); err != nil { // what a failed build left
		return "", err
	}
	if err := os.CopyFS(dir, source); err != nil {
		return "", err
	}
	// The compiler of a builder that was killed may still be writing its own output.
	partial := fmt.Sprint(output, ".", os.Getpid())
	command := exec.Command(compiler, append(args, "-o", partial)...)
	command.Dir = dir
	if messages, err := command.CombinedOutput(); err != nil {
		return "", fmt.Errorf("g++ in %s: %w\n%s", dir, err, messages)
	}
	return output, os.Rename(partial, output)
}

func fingerprint(source fs.FS, args []string) (string, error) {
	hash := sha256.New()
	fmt.Fprintf(hash, "%s %q\n", runtime.GOARCH, args)
	err := fs.WalkDir(source, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := fs.ReadFile(source, path)
		fmt.Fprintf(hash, "%q %d\n%s", path, len(content), content)
		return err
	})
	return fmt.Sprintf("%x", hash.Sum(nil)[:12]), err
}
