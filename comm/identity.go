package comm

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/planner"
)

func digest(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return binary.LittleEndian.Uint64(sum[:])
}

// These identities are hints, and every link is proven, so an unreadable file
// costs at most a failed attempt. Host names play no part: hosts share them,
// and containers of one host do not.
var (
	thisProcess = sync.OnceValue(func() uint64 { return digest(rand.Text()) })
	bootID      = sync.OnceValue(func() string {
		id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
		return string(id)
	})
)

// localHost identifies the reach of an abstract Unix socket.
func localHost() uint64 {
	namespace, _ := os.Readlink("/proc/self/ns/net")
	return digest(bootID() + namespace)
}

func describeSelf(cfg *config.Config, device int) planner.Member {
	m := planner.MemberOf(cfg)
	m.Machine, m.Host, m.Process, m.Nonce = digest(bootID()), localHost(), thisProcess(), digest(rand.Text())
	m.NamesDevice = device >= 0
	if cfg.HostID != "" {
		m.Host = digest(cfg.HostID)
	}
	if unix.SchedGetaffinity(0, &m.CPUs) != nil { // more CPUs than the set holds
		m.CPUs.Fill()
	}
	return m
}
