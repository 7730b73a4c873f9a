package cuda

// Context returns the device's primary context.
func (d *Device) Context() uintptr { return d.context }

// SwapThreadState sets the calling thread's context and capture mode as a
// framework would, and returns what they were.
func SwapThreadState(ctx uintptr, mode int32) (oldCtx uintptr, oldMode int32) {
	cuCtxGetCurrent.run(0, ref(&oldCtx))
	cuCtxSetCurrent.run(0, val(ctx))
	cuThreadExchangeStreamCaptureMode.run(0, ref(&mode))
	return oldCtx, mode
}

// Hide makes the driver seem to lack a function until restore is called.
func Hide(name string) (restore func()) {
	s := symbolNamed(name)
	address := s.address
	s.address = 0
	return func() { s.address = address }
}

// MissingSymbols lists the functions that the driver lacks.
func MissingSymbols() (names []string) {
	for _, s := range symbols {
		if s.address == 0 {
			names = append(names, s.name)
		}
	}
	return names
}

func symbolNamed(name string) *symbol {
	for _, s := range symbols {
		if s.name == name {
			return s
		}
	}
	return nil
}
