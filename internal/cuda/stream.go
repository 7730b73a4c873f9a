package cuda

// A Stream is a CUstream or cudaStream_t. Zero is the legacy default stream.
type Stream uintptr

// An Event marks a point in a stream.
type Event uintptr

// NewStream returns a stream that does not synchronise with the default stream.
func (d *Device) NewStream() (Stream, error) {
	var s Stream
	err := d.call(cuStreamCreate, ref(&s), val(streamNonBlocking))
	return s, err
}

// DestroyStream releases s. Work already queued still runs.
func (d *Device) DestroyStream(s Stream) error { return d.call(cuStreamDestroy, val(s)) }

// Sync waits for the work queued on s. Nothing interrupts it: a wait that must
// be able to end polls Query.
func (d *Device) Sync(s Stream) error { return d.call(cuStreamSynchronize, val(s)) }

// Query reports whether all work queued on s has finished.
func (d *Device) Query(s Stream) (idle bool, err error) {
	result := cuStreamQuery.run(d.context, val(s))
	if result == errNotReady {
		return false, nil
	}
	return result == success, cuStreamQuery.check(result)
}

// NewEvent returns an event that keeps no time.
func (d *Device) NewEvent() (Event, error) {
	var e Event
	err := d.call(cuEventCreate, ref(&e), val(eventDisableTiming))
	return e, err
}

// Record makes e stand for the work queued on s so far.
func (d *Device) Record(e Event, s Stream) error { return d.call(cuEventRecord, val(e), val(s)) }

// WaitEvent holds later work on s until the work that e now stands for has finished.
func (d *Device) WaitEvent(s Stream, e Event) error {
	return d.call(cuStreamWaitEvent, val(s), val(e), val(0))
}

// DestroyEvent releases e. Waits already queued still hold.
func (d *Device) DestroyEvent(e Event) error { return d.call(cuEventDestroy, val(e)) }

// WaitAtLeast32 waits until int32(*p - v) >= 0, so a counter may wrap round.
func WaitAtLeast32(p Ptr, v uint32) StreamOp {
	return StreamOp{operation: opWait32, address: p, value: uint64(v), flags: waitGEQ}
}

// WaitAnyBit64 waits until *p & mask != 0. It needs Device.StreamOps64.
func WaitAnyBit64(p Ptr, mask uint64) StreamOp {
	return StreamOp{operation: opWait64, address: p, value: mask, flags: waitAnd}
}

// Write32 stores v at p, once the stream's earlier writes are visible to the whole system.
func Write32(p Ptr, v uint32) StreamOp {
	return StreamOp{operation: opWrite32, address: p, value: uint64(v), flags: writeDefault}
}

// Batch queues ops on s in order. After an error some of them may be queued.
func (d *Device) Batch(s Stream, ops []StreamOp) error {
	for first := 0; first < len(ops); first += maxBatch {
		count := min(len(ops)-first, maxBatch)
		if err := d.call(cuStreamBatchMemOp, val(s), val(count), ref(&ops[first]), val(0)); err != nil {
			return err
		}
	}
	return nil
}
