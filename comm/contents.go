package comm

// Bytes returns the memory of a buffer on the host, without a copy. It is nil for
// a buffer on the device, and for one whose description is wrong.
func (b Buffer) Bytes() []byte {
	if b.OnDevice() || !b.valid() {
		return nil
	}
	return b.bytes()
}

// Err returns the [ErrArgument] that a call would give for b's description, or nil.
func (b Buffer) Err() error {
	if !b.valid() {
		return refuse("the buffer " + b.whyInvalid())
	}
	return nil
}
