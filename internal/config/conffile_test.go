package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func writeConf(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), ".nccl.conf")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestConfFilesAsPeopleSaveThem(t *testing.T) {
	const clean = "NCCL_HOSTID=a#b\nNCCL_IB_HCA==mlx5_0\n"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"clean":      clean,
		"CRLF":       strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":         strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":        "\ufeff" + clean,
		"UTF-16":     utf16,
		"no newline": strings.TrimSpace(clean),
		"comments":   "# caf\xe9\n\n  # it's\nNCCL_HOSTID=a#b # host\nNCCL_IB_HCA==mlx5_0\t#\nNCCL_DEBUG= # off\n",
		"spaces":     "\t NCCL_HOSTID\u00a0= a#b \n nccl_ib_hca = =mlx5_0\n",
		"shell":      "export NCCL_HOSTID='a#b' # it's\nexport\tNCCL_IB_HCA=\"=mlx5_0\"\nexport FI_PROVIDER=efa\n",
		"repeated":   clean + "NCCL_HOSTID=later\n",
	} {
		c := mustParse(t, "NCCL_CONF_FILE="+writeConf(t, text))
		if c.HostID != "a#b" || c.HCAs.String() != "=mlx5_0" {
			t.Errorf("%s: %v", name, c)
		}
	}
}

func TestBrokenConfFiles(t *testing.T) {
	for line, cause := range map[string]string{
		"GOCCL_TOKEN hunter2":      "want NAME=value",
		`GOCCL_TOKEN="hunter2`:     "closing quote",
		`GOCCL_TOKEN="hunter2" x`:  "after its closing quote",
		"GOCCL_TOKEN=“hunter2”":    "typographic quotes",
		"GOCCL_TOKEN=hunter2\x00x": "control character",
		"NCCL_CROSS_NIC=7":         `NCCL_CROSS_NIC="7"`,
	} {
		path := writeConf(t, "# first\r\n\r\n"+line+"\r\n")
		_, err := Parse(lookup("NCCL_CONF_FILE=" + path))
		wantError(t, err, path+":3: ", cause)
		if err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the token is in %q", err)
		}
	}
	mustParse(t, "NCCL_CONF_FILE="+writeConf(t, strings.Repeat("#", maxConfSize)))
	_, err := Parse(lookup("NCCL_CONF_FILE=" + writeConf(t, strings.Repeat("#", maxConfSize+1))))
	wantError(t, err, "at most 1 MiB")
}

func TestPrecedence(t *testing.T) {
	system := writeConf(t, "GOCCL_HOSTID=system\nGOCCL_MAX_CTAS=1\nNCCL_CROSS_NIC=1\n")
	user := writeConf(t, "GOCCL_HOSTID=user\nNCCL_MAX_CTAS=3\nGOCCL_MAX_CTAS=2\n")
	named := writeConf(t, "NCCL_HOSTID=named\n")
	for _, tc := range []struct {
		env, user, host string
		ctas            int
	}{
		{"", user, "user", 2},
		{"NCCL_HOSTID=env", user, "env", 2},
		{"NCCL_CONF_FILE=" + named, user, "named", 1},
		{"", user + ".absent", "system", 1},
		{"", "/dev/null/.nccl.conf", "system", 1},
	} {
		c, err := load(environment(lookup(tc.env)), tc.user, system)
		if err != nil || c.HostID != tc.host || c.MaxCTAs != tc.ctas || c.CrossNIC != 1 {
			t.Errorf("%+v: %v, %v", tc, c, err)
		}
	}
}

func TestLoadNotesWhatItPassesOver(t *testing.T) {
	t.Setenv("HOME", filepath.Dir(writeConf(t, "NCCL_BUFFSIZE=LL\nGOCCL_TOKN=hunter2\n")))
	t.Setenv("NCCL_CONF_FILE", "")
	t.Setenv("GOCCL_CONF_FILE", "")
	t.Setenv("NCCL_NVLS_ENABLE", "0")
	c, err := Load()
	if err != nil {
		t.Fatal(err)
	}
	notes := strings.Join(c.Notes, "\n")
	for name, want := range map[string]bool{"NCCL_BUFFSIZE": true, "NCCL_NVLS_ENABLE": true, "GOCCL_TOKN": true, "hunter2": false, "CONF_FILE": false} {
		if strings.Contains(notes, name) != want {
			t.Errorf("%s noted: want %v in\n%s", name, want, notes)
		}
	}
}
