package config

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the table in docs/settings.md")

func TestSettingsPageIsCurrent(t *testing.T) {
	const path = "../../docs/settings.md"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	m := regexp.MustCompile(`(?s)^(.*-update -->\n).*(<!-- End of the generated table.*)$`).FindSubmatch(page)
	if m == nil {
		t.Fatalf("%s lacks the comments round its table", path)
	}
	var table strings.Builder
	table.WriteString("\n| Variable | Default | Meaning |\n|---|---|---|\n")
	for _, s := range Settings() {
		fmt.Fprintf(&table, "| `%s` | %s | %s |\n", s.Name, s.Default, s.Doc)
	}
	want := string(m[1]) + table.String() + "\n" + string(m[2])
	if *update {
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if string(page) != want {
		t.Errorf("%s is stale: run go test ./internal/config -update", path)
	}
}
