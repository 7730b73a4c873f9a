package transport

import (
	"io/fs"
	"net"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// One flow fills flowMegabits, and more flows than a link needs only make it drop packets.
// mostByDefault of them carry what one core can feed.
const (
	flowMegabits  = 10_000
	mostByDefault = 4
)

// cloudVendors make the NICs of AWS and Google Cloud, whose networks cap each flow.
var cloudVendors = []string{"0x1d0f", "0x1ae0"}

// socketsFor says how many sockets fill an interface in /sys/class/net.
func socketsFor(classNet fs.FS, name string) int {
	read := func(file string) string {
		text, _ := fs.ReadFile(classNet, path.Join(name, file)) // many interfaces lack either
		return strings.TrimSpace(string(text))
	}
	if slices.Contains(cloudVendors, read("device/vendor")) {
		return mostByDefault
	}
	megabits, _ := strconv.Atoi(read("speed"))
	return max(1, min(mostByDefault, (megabits+flowMegabits-1)/flowMegabits))
}

// socketsByAddress holds the answer for each of the host's addresses.
var socketsByAddress = sync.OnceValue(func() map[string]int {
	sockets := map[string]int{}
	interfaces, _ := net.Interfaces() // what is not listed gets one socket
	for _, nic := range interfaces {
		if n := socketsFor(os.DirFS("/sys/class/net"), nic.Name); n > 1 {
			addrs, _ := nic.Addrs()
			for _, a := range addrs {
				ip, _, _ := strings.Cut(a.String(), "/")
				sockets[ip] = n
			}
		}
	}
	return sockets
})

// defaultSockets returns how many sockets a link needs whose first is conn. Within a
// host, only the cores that feed them are a limit.
func defaultSockets(conn net.Conn, feeders int) int {
	from, isTCP := conn.LocalAddr().(*net.TCPAddr)
	if !isTCP || from.IP.IsLoopback() || from.IP.Equal(conn.RemoteAddr().(*net.TCPAddr).IP) {
		return max(1, feeders)
	}
	return max(1, socketsByAddress()[from.IP.String()])
}
