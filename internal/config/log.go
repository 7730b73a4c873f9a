package config

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
)

// logFiles stay open for the life of the process, shared by its communicators.
var logFiles = struct {
	sync.Mutex
	byPath map[string]*os.File
}{byPath: map[string]*os.File{}}

func applyDebug(c *Config, v Value) error {
	switch strings.ToUpper(v.Text) {
	case "NONE", "OFF", "ERROR":
		c.Debug = slog.LevelError
	case "VERSION", "WARN":
		c.Debug = slog.LevelWarn
	case "INFO", "ABORT":
		c.Debug = slog.LevelInfo
	case "TRACE":
		c.Debug = slog.LevelDebug
	default:
		return errors.New("want NONE, VERSION, WARN, INFO or TRACE")
	}
	return nil
}

// Logger returns a logger at NCCL_DEBUG's level that writes a line per record
// to NCCL_DEBUG_FILE, or else to standard error. The caller logs Notes.
func (c *Config) Logger() (*slog.Logger, error) {
	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	pid := os.Getpid()
	out := os.Stderr
	if c.DebugFile != "" {
		path := strings.NewReplacer("%%", "%", "%h", host, "%p", strconv.Itoa(pid)).Replace(c.DebugFile)
		if out, err = openLog(path); err != nil {
			return nil, fmt.Errorf("NCCL_DEBUG_FILE: %w", err)
		}
	}
	handler := slog.NewTextHandler(out, &slog.HandlerOptions{Level: c.Debug})
	return slog.New(handler).With("goccl", fmt.Sprintf("%s:%d", host, pid)), nil
}

// openLog appends, so that ranks given one path do not overwrite each other.
func openLog(path string) (*os.File, error) {
	// Opened by name, these would get a file offset of their own, or fail on a socket.
	switch path {
	case "/dev/stdout":
		return os.Stdout, nil
	case "/dev/stderr":
		return os.Stderr, nil
	}
	logFiles.Lock()
	defer logFiles.Unlock()
	if f := logFiles.byPath[path]; f != nil {
		return f, nil
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return nil, err
	}
	logFiles.byPath[path] = f
	return f, nil
}
