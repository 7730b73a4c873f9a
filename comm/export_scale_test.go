package comm

import "github.com/goccl/goccl/internal/control"

// ControlCounts returns what the rank's part of the control plane has cost.
func (c *Comm) ControlCounts() control.Counts { return c.plane.Plane().Counts() }
