package cuda

// An IPCHandle names an allocation from cuMemAlloc to other processes. It is a CUipcMemHandle.
type IPCHandle [8]uint64

// ExportIPC returns the handle of the allocation that starts at base.
func (d *Device) ExportIPC(base Ptr) (h IPCHandle, err error) {
	err = d.call(cuIpcGetMemHandle, ref(&h), val(base))
	return h, err
}

// OpenIPC maps another process's allocation for d.
func (d *Device) OpenIPC(h IPCHandle) (p Ptr, err error) {
	if cuIpcOpenMemHandle.address == 0 {
		return 0, cuIpcOpenMemHandle.missing()
	}
	err = cuIpcOpenMemHandle.check(openIPC(d.context, &p, &h))
	return p, err
}

// CloseIPC undoes OpenIPC. Like Free, it may wait for all work on the device.
func (d *Device) CloseIPC(p Ptr) error { return d.callBetweenLaunches(cuIpcCloseMemHandle, val(p)) }
