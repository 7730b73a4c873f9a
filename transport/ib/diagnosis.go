package ib

// The limits on locked memory below which RDMA is not used, and uses smaller buffers.
const (
	LeastLockLimit = leastLockLimit
	AmpleLockLimit = ampleLockLimit
)

// LockLimit returns the bytes that the process may register, or math.MaxInt64.
func LockLimit() int64 { return lockLimit() }
