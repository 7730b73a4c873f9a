package config

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestLogger(t *testing.T) {
	host, err := os.Hostname()
	if err != nil {
		t.Fatal(err)
	}
	for level, linesEach := range map[string]int{"NONE": 0, "": 1, "VERSION": 1, "info": 2, "TRACE": 3} {
		dir := t.TempDir()
		c := mustParse(t, "NCCL_DEBUG="+level, "NCCL_DEBUG_FILE="+dir+"/%h.%p.log", "GOCCL_TOKEN=hunter2")
		for range 2 {
			log, err := c.Logger()
			if err != nil {
				t.Fatal(err)
			}
			log.Warn("a peer's\ntext", "config", c, "printed", fmt.Sprintf("%+v", *c))
			log.Info("0 -> 1 via P2P/direct")
			log.Debug("detail")
		}
		data, err := os.ReadFile(fmt.Sprintf("%s/%s.%d.log", dir, host, os.Getpid()))
		if err != nil {
			t.Fatal(err)
		}
		text := string(data)
		if strings.Count(text, "\n") != 2*linesEach || strings.Contains(text, "hunter2") ||
			strings.Contains(text, "0 -> 1 via P2P/direct") != (linesEach >= 2) {
			t.Errorf("NCCL_DEBUG=%s logged:\n%s", level, text)
		}
	}
	_, err = mustParse(t, "NCCL_DEBUG_FILE="+t.TempDir()+"/absent/log").Logger()
	wantError(t, err, "NCCL_DEBUG_FILE", "absent")
}
