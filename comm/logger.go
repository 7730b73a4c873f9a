package comm

import "log/slog"

// Logger returns the rank's logger, for a package that builds on the communicator.
func (c *Comm) Logger() *slog.Logger {
	if c == nil || c.log == nil {
		return slog.Default()
	}
	return c.log
}
