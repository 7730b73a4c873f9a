package cuda

import (
	"errors"
	"runtime"
)

// A Graph is captured work, instantiated and ready to replay.
type Graph uintptr

// Capturing reports whether work queued on s goes into a graph instead of running.
func (d *Device) Capturing(s Stream) (bool, error) {
	var status int32
	err := d.call(cuStreamIsCapturing, val(s), ref(&status))
	return status != captureStatusNone, err
}

// BeginCapture starts capturing s in global mode, as frameworks do. The driver
// ties such a capture to a thread, so the calling goroutine stays locked to its
// own until it calls EndCapture.
func (d *Device) BeginCapture(s Stream) error {
	runtime.LockOSThread()
	err := d.call(cuStreamBeginCapture, val(s), val(captureGlobal))
	if err != nil {
		runtime.UnlockOSThread()
	}
	return err
}

// EndCapture ends the capture that this goroutine began on s.
func (d *Device) EndCapture(s Stream) (Graph, error) {
	var template uintptr
	err := d.call(cuStreamEndCapture, val(s), ref(&template))
	if !failedWith(err, errIllegalState) && !failedWith(err, errCaptureWrongThread) {
		runtime.UnlockOSThread()
	}
	if err != nil {
		return 0, err
	}
	var g Graph
	err = d.call(cuGraphInstantiate, ref(&g), val(template), val(0))
	err = errors.Join(err, d.call(cuGraphDestroy, val(template)))
	return g, err
}

// Replay queues the work of g on s.
func (d *Device) Replay(g Graph, s Stream) error { return d.call(cuGraphLaunch, val(g), val(s)) }

// DestroyGraph releases g. Replays already queued still run.
func (d *Device) DestroyGraph(g Graph) error { return d.call(cuGraphExecDestroy, val(g)) }
