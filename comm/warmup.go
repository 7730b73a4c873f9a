package comm

import "context"

// WarmUp makes the links that calls on host memory need, Send and Recv too, which
// otherwise the first call that needs each does. All ranks call it together.
func (c *Comm) WarmUp(ctx context.Context) error {
	return c.warmUp(ctx, false, func() error {
		for _, option := range c.host.planner().Everyday() {
			if _, err := c.host.route(ctx, option); err != nil {
				return err
			}
		}
		return c.host.engine.ConnectTransfers(ctx)
	})
}

// WarmUpDevice is WarmUp for device memory. It loads the kernels too.
func (c *Comm) WarmUpDevice(ctx context.Context) error {
	return c.warmUp(ctx, true, func() error {
		if c.gpu.planner == nil {
			if err := c.startDevice(ctx); err != nil {
				return err
			}
		}
		if _, err := c.gpu.open(); err != nil {
			return err
		}
		for _, option := range c.gpu.planner.Everyday() {
			if _, err := c.gpu.route(ctx, option, signature{Kind: kindWarmUp}); err != nil {
				return err
			}
		}
		return c.gpu.engine.Load().ConnectTransfers(ctx)
	})
}

func (c *Comm) warmUp(ctx context.Context, device bool, connect func() error) error {
	if err := c.acquire(ctx); err != nil {
		return err
	}
	defer c.release()
	seq, err := c.begin(ctx, &signature{Kind: kindWarmUp, Device: device})
	if c.unchecked.Store(seq); err == nil {
		err = connect()
	}
	if err != nil {
		return c.fail(ctx, err)
	}
	return nil
}
