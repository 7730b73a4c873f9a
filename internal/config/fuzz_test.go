package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// only is an environment of one variable.
func only(name, text string) func(string) (string, bool) {
	return func(asked string) (string, bool) { return map[string]string{name: text}[asked], asked == name }
}

func FuzzSetting(f *testing.F) {
	for i := range settings {
		for _, text := range []string{"1", "^mlx5_0:1,=eth", "allreduce:ring;tree", "20000-20099", "[::1]:80", "\x1b[2J\n"} {
			f.Add(uint(i), text)
		}
	}
	f.Fuzz(func(t *testing.T, index uint, text string) {
		s := settings[index%uint(len(settings))]
		if s.Name == confFile.Name { // the fuzzer must not choose files
			return
		}
		_, err := Parse(only(s.Name, text))
		if err != nil && (!strings.Contains(err.Error(), s.Name) || strings.ContainsAny(err.Error(), "\n\r\x1b")) {
			t.Fatalf("the error for %s is %q", s.Name, err)
		}
	})
}

func FuzzConfFile(f *testing.F) {
	f.Add([]byte("# a comment\nexport NCCL_ALGO = 'Ring' # another\r\nGOCCL_TOKEN=x\nNCCL_ALGO=Tree"))
	f.Add([]byte("\xff\xfeN\x00=\x001\x00"))
	f.Add([]byte("NCCL_DEBUG=“\x1b[2J”\n"))
	path := filepath.Join(f.TempDir(), "goccl.conf")
	f.Fuzz(func(t *testing.T, data []byte) {
		if err := os.WriteFile(path, data, 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := Parse(only(confFile.Name, path))
		if err != nil && (!strings.Contains(err.Error(), path) || strings.ContainsAny(err.Error(), "\r\x1b")) {
			t.Fatalf("the error is %q", err)
		}
	})
}
