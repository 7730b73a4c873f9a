package verbs

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// CQ is a completion queue with a channel of its own.
type CQ struct {
	context *cContext
	channel *cChannel
	handle  uintptr
	batch   [32]Completion
	event   [2]uintptr // what ibv_get_cq_event fills in
}

// NewCQ returns a queue with room for that many completions.
func (d *Device) NewCQ(entries int) (*CQ, error) {
	channel, err := createChannel.create(address(d.context))
	if err != nil {
		return nil, err
	}
	q := &CQ{context: d.context, channel: (*cChannel)(channel)}
	var handle unsafe.Pointer
	if err = unix.SetNonblock(q.FD(), true); err == nil {
		handle, err = createCQ.create(address(d.context), uintptr(entries), 0, uintptr(channel), 0)
	}
	if err != nil {
		return nil, errors.Join(err, destroyChannel.destroy(uintptr(channel)))
	}
	q.handle = uintptr(handle)
	return q, nil
}

// Poll returns a batch of completions, valid until the next call, and whether more may wait.
func (q *CQ) Poll() (batch []Completion, more bool, err error) {
	n := callInt(q.context.pollCQ, q.handle, uintptr(len(q.batch)), uintptr(unsafe.Pointer(&q.batch)), 0, 0)
	if n < 0 {
		return nil, false, errors.New("ibv_poll_cq failed")
	}
	return q.batch[:n], n == len(q.batch), nil
}

// FD returns a descriptor that becomes readable at the first completion after Arm.
func (q *CQ) FD() int { return int(q.channel.fd) }

// Arm forgets earlier events, and asks for one. Completions that are already
// queued raise none, so poll between Arm and sleeping.
func (q *CQ) Arm() error {
	for callInt(getCQEvent.address, address(q.channel), uintptr(unsafe.Pointer(&q.event[0])), uintptr(unsafe.Pointer(&q.event[1])), 0, 0) == 0 {
		callInt(ackCQEvents.address, q.handle, 1, 0, 0, 0)
	}
	return check("ibv_req_notify_cq", callInt(q.context.notifyCQ, q.handle, 0, 0, 0, 0))
}

// Close must follow that of the queue pairs that use q.
func (q *CQ) Close() error {
	return errors.Join(destroyCQ.destroy(q.handle), destroyChannel.destroy(address(q.channel)))
}

// Err returns why the work failed, or nil.
func (c *Completion) Err() error {
	if c.status == 0 {
		return nil
	}
	return errors.New(statusText.text(uintptr(c.status)))
}

// Told reports whether a peer's WriteAndTell has landed, with Word.
func (c *Completion) Told() bool { return c.opcode&received != 0 }
