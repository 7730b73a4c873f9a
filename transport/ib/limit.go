package ib

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// Below leastLockLimit buffers would be so small that a socket is faster.
	leastLockLimit = 1 << 20
	// From ampleLockLimit a rank's links to one NIC have all the room that they take.
	ampleLockLimit = 64 << 20
	unlimited      = math.MaxInt64
)

// lockLimit returns the bytes that the process may register.
var lockLimit = sync.OnceValue(func() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > 1<<46 {
		return unlimited
	}
	// CAP_IPC_LOCK lifts the limit, but not from inside a user namespace. So ask the
	// kernel, by locking more than the limit of addresses that have no pages.
	mem, err := unix.Mmap(-1, 0, int(limit.Cur)+1, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE|unix.MAP_LOCKED)
	if err == nil && unix.Munmap(mem) == nil {
		return unlimited
	}
	return int64(limit.Cur)
})

// regionShare is the part of the limit for callers' buffers, which must not crowd out links.
func regionShare() int64 { return lockLimit() / 4 }

func describeLimit() string {
	return fmt.Sprintf("the limit on locked memory (ulimit -l) is %d KiB", lockLimit()>>10)
}

// blameLimit names the limit in an error that it may have caused.
func blameLimit(err error) error {
	if lockLimit() != unlimited && (errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM)) {
		return fmt.Errorf("%w: %s", err, describeLimit())
	}
	return err
}
