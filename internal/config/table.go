package config

import (
	"math"
	"slices"
	"strings"

	"github.com/goccl/goccl/internal/ports"
)

const (
	ncclPrefix  = "NCCL_"
	gocclPrefix = "GOCCL_"
)

// RunIDVariable marks the ranks of one `goccl run`. It is not a setting.
const RunIDVariable = "GOCCL_RUN_ID"

// Setting is one row of the table that drives parsing and docs/settings.md.
type Setting struct {
	Name    string // an NCCL_ name may also be spelt GOCCL_
	Default string // Markdown
	Doc     string // Markdown
	Secret  bool   // its value is never shown

	apply func(*Config, Value) error
}

// Settings lists every setting, in the order they are applied.
func Settings() []Setting { return slices.Clone(settings) }

// names returns the spellings of s, strongest first.
func (s Setting) names() []string {
	if rest, ok := strings.CutPrefix(s.Name, ncclPrefix); ok {
		return []string{gocclPrefix + rest, s.Name}
	}
	return []string{s.Name}
}

func (s Setting) find(sources ...source) (Value, bool) {
	for _, src := range sources {
		for _, name := range s.names() {
			if v := src.get(name); v.Text != "" {
				return v, true
			}
		}
	}
	return Value{}, false
}

// field makes the apply function of a setting that fills one field.
func field[T any](of func(*Config) *T, parse func(string) (T, error)) func(*Config, Value) error {
	return func(c *Config, v Value) (err error) {
		*of(c), err = parse(v.Text)
		return err
	}
}

var confFile = Setting{
	Name: "NCCL_CONF_FILE", Default: "`~/.nccl.conf`",
	Doc: "The user's conf file. Read from the environment only; the file must exist.",
	// Config.sources has acted on it by the time the table is applied.
	apply: func(*Config, Value) error { return nil },
}

var settings = []Setting{
	{
		Name: "GOCCL_TRANSPORT", Default: "all",
		Doc:   "Allows only the listed transports: any of `p2p`, `shm`, `ib`, `tcp`, with commas. A pair of ranks that none of them can connect fails with the reason.",
		apply: applyTransportList,
	},
	{
		Name: "GOCCL_STRICT", Default: "0",
		Doc:   "1 turns each warning of a [slower way](doctor.md#downgrades) into an error.",
		apply: field(func(c *Config) *bool { return &c.Strict }, parseBool),
	},
	{
		Name: "GOCCL_P2P_PROBE", Default: "`child`",
		Doc:   "Where the [proof of a pair of GPUs](doctor.md#the-proof-of-p2p) runs. `inline` starts no process and is faster, but cannot end a kernel that is stuck.",
		apply: field(func(c *Config) *bool { return &c.InlineProbe }, parseInlineProbe),
	},
	{
		Name: "NCCL_P2P_LEVEL", Default: "by topology",
		Doc:   "The longest path between GPUs that p2p may take: `" + strings.Join(pathTypes, "`, `") + "`, or NCCL's old numbers (0 LOC, 1 PIX, 2 PXB, 3 PHB, 4 and up SYS). `LOC` turns p2p off.",
		apply: applyP2PLevel,
	},
	{
		Name: "NCCL_P2P_DISABLE", Default: "0",
		Doc:   "1 turns p2p off, whatever `NCCL_P2P_LEVEL` says.",
		apply: disable(P2P, parseBool),
	},
	{
		Name: "NCCL_SHM_DISABLE", Default: "0",
		Doc:   "1 turns shm off.",
		apply: disable(SHM, parseBool),
	},
	{
		Name: "NCCL_IB_DISABLE", Default: "0",
		Doc:   "Any number but 0 turns ib off.",
		apply: disable(IB, parseNonZero),
	},
	{
		Name: "NCCL_NET", Default: "ib, then tcp",
		Doc:   "`IB` or `Socket`: the only network transport to use. It leaves p2p and shm on. A plugin's name is passed over.",
		apply: applyNet,
	},
	{
		Name: "NCCL_SOCKET_IFNAME", Default: "automatic",
		Doc:   "The network interfaces to use, as a [device list](#device-lists).",
		apply: field(func(c *Config) *Filter { return &c.Interfaces }, parseInterfaces),
	},
	{
		Name: "NCCL_SOCKET_FAMILY", Default: "both",
		Doc:   "`AF_INET` or `AF_INET6`: the only kind of address at which other hosts reach this rank, and to which rank 0's name resolves.",
		apply: field(func(c *Config) *Family { return &c.Sockets.Family }, parseFamily),
	},
	{
		Name: "NCCL_SOCKET_NTHREADS", Default: "automatic",
		Doc:   "Times `NCCL_NSOCKS_PERTHREAD`, the [sockets in a tcp link](clusters.md#several-sockets), at most 64. With neither set, 1 to 4 by the interface's speed.",
		apply: multiplySockets,
	},
	{
		Name: "NCCL_NSOCKS_PERTHREAD", Default: "automatic",
		Doc:   "The other factor. If only one is set, the other is 1.",
		apply: multiplySockets,
	},
	{
		Name: "GOCCL_PORT_RANGE", Default: "any port",
		Doc:   "The TCP ports to listen on, [for firewalls](clusters.md#firewalls), such as `20000-20099`.",
		apply: field(func(c *Config) *ports.Range { return &c.Sockets.Ports }, ports.Parse),
	},
	{
		Name: "GOCCL_ENCRYPT", Default: "0",
		Doc:   "1 [encrypts](clusters.md#encryption) this rank's tcp links with TLS, and turns ib off.",
		apply: applyEncrypt,
	},
	{
		Name: "NCCL_IB_HCA", Default: "all",
		Doc:   "The RDMA ports to use, as a [device list](#device-lists).",
		apply: field(func(c *Config) *Filter { return &c.HCAs }, parseFilter),
	},
	{
		Name: "NCCL_IB_GID_INDEX", Default: "automatic",
		Doc:   "The GID that RoCE ports send from. Unset or -1, [each is tried](rdma.md#choosing-a-route).",
		apply: field(func(c *Config) *int { return &c.RDMA.GIDIndex }, orUnset(-1, 255)),
	},
	{
		Name: "NCCL_IB_TIMEOUT", Default: "20",
		Doc:   "A NIC resends after 4.096 µs × 2^n without an answer. 0, or 32 and up, is never.",
		apply: field(func(c *Config) *int { return &c.RDMA.Timeout }, parseRDMATimeout),
	},
	{
		Name: "NCCL_IB_RETRY_CNT", Default: "7",
		Doc:   "How often it resends before the link [fails over](rdma.md#failover). More than 7 counts as 7.",
		apply: field(func(c *Config) *int { return &c.RDMA.Retries }, parseRetries),
	},
	{
		Name: "NCCL_IB_TC", Default: "0",
		Doc:   "The traffic class of RDMA packets.",
		apply: field(func(c *Config) *int { return &c.RDMA.TrafficClass }, orUnset(0, 255)),
	},
	{
		Name: "NCCL_IB_SL", Default: "0",
		Doc:   "Their service level.",
		apply: field(func(c *Config) *int { return &c.RDMA.ServiceLevel }, orUnset(0, 15)),
	},
	{
		Name: "NCCL_IB_PKEY", Default: "0",
		Doc:   "The index of the partition key.",
		apply: field(func(c *Config) *int { return &c.RDMA.PKeyIndex }, intUpTo(math.MaxUint16)),
	},
	{
		Name: "NCCL_IB_QPS_PER_CONNECTION", Default: "1",
		Doc:   "The queue pairs that a link has on each NIC, up to 128. More give a fabric more flows to spread.",
		apply: field(func(c *Config) *int { return &c.RDMA.QPs }, parseQPs),
	},
	{
		Name: "NCCL_ALGO", Default: "by cost model",
		Doc:   "The [algorithms](#algorithms) to choose from: `Ring`, `Tree`, `OneShot`, `TwoShot`, or `Direct` for the last two.",
		apply: applyAlgo,
	},
	{
		Name: "GOCCL_HIERARCHICAL", Default: "by cost model",
		Doc:   "Across hosts `Ring` also allows `HierRing`, and `Tree` allows `HierTree`. 1 leaves only these [hierarchical forms](topology.md#algorithms), and 0 only the flat ones. `Direct` likewise allows `HierDirect` for 16-bit floats, which 1 forces if `NCCL_ALGO` is `Direct`.",
		apply: field(func(c *Config) *Hierarchy { return &c.Hierarchy }, parseHierarchy),
	},
	{
		Name: "GOCCL_REPRODUCIBLE", Default: "0",
		Doc:   "1 reduces in rank order, so that the bits do not depend on size, transport, layout or processor. It holds for the job if any rank sets it.",
		apply: field(func(c *Config) *bool { return &c.Reproducible }, parseBool),
	},
	{
		Name: "NCCL_PROTO", Default: "by cost model",
		Doc:   "How GPU kernels frame messages, in the grammar of `NCCL_ALGO`: `LL` (a flag in every word, for small calls) or `Simple`. Long rings, wide partial results and processes that take turns on a GPU always use `Simple`.",
		apply: applyProto,
	},
	{
		Name: "GOCCL_DEVICE", Default: "by local rank",
		Doc:   "The CUDA device of this rank, from 0.",
		apply: field(func(c *Config) *int { return &c.Device }, intUpTo(math.MaxInt32)),
	},
	{
		Name: "NCCL_MAX_CTAS", Default: "no cap",
		Doc:   "The most thread blocks that one rank's kernel may use. 0 is no cap.",
		apply: field(func(c *Config) *int { return &c.MaxCTAs }, intUpTo(math.MaxInt32)),
	},
	{
		Name: "NCCL_COMM_ID", Default: "from the launcher",
		Doc:   "Where rank 0 listens: `host:port`, `ipv4:port` or `[ipv6]:port`. Wins over `MASTER_ADDR` and `MASTER_PORT`.",
		apply: field(func(c *Config) *string { return &c.CommID }, parseHostPort),
	},
	{
		Name: "GOCCL_TOKEN", Default: "`~/.goccl/key`", Secret: true,
		Doc:   "The job's [secret](#the-secret): long random text, the same on every rank.",
		apply: field(func(c *Config) *string { return &c.Token }, parseText),
	},
	{
		Name: "NCCL_HOSTID", Default: "from the system",
		Doc:   "Any text. Ranks with different values count as being on different hosts.",
		apply: field(func(c *Config) *string { return &c.HostID }, parseText),
	},
	{
		Name: "GOCCL_SILENCE_TIMEOUT", Default: "10s",
		Doc:   "How long a rank may go unheard before it counts as dead: `30s`, `2m`, or a number of seconds.",
		apply: applySilence,
	},
	{
		Name: "NCCL_TOPO_FILE", Default: "`/var/run/nvidia-topologyd/virtualTopology.xml` if present",
		Doc:   "A topology in NCCL's XML, merged with what is detected.",
		apply: field(func(c *Config) *string { return &c.TopoFile }, parseText),
	},
	{
		Name: "GOCCL_TOPO_OVERLAY", Default: "none",
		Doc:   "A topology file to [plan for in place of the real hardware](topology.md#laying-a-file-over-other-hardware): each host's i-th rank plays the file's i-th GPU. Set it on all ranks or none.",
		apply: field(func(c *Config) *string { return &c.TopoOverlay }, parseText),
	},
	{
		Name: "NCCL_TOPO_DUMP_FILE", Default: "none",
		Doc:   "Where to write the topology as XML.",
		apply: field(func(c *Config) *string { return &c.TopoDumpFile }, parseText),
	},
	{
		Name: "NCCL_TOPO_DUMP_FILE_RANK", Default: "0",
		Doc:   "The rank that writes it.",
		apply: field(func(c *Config) *int { return &c.TopoDumpRank }, intUpTo(math.MaxInt32)),
	},
	{
		Name: "NCCL_NET_GDR_LEVEL", Default: "by topology",
		Doc:   "The longest path between a GPU and a NIC for GPUDirect RDMA. Takes the values of `NCCL_P2P_LEVEL`.",
		apply: field(func(c *Config) *string { return &c.GDRLevel }, parsePathType),
	},
	{
		Name: "NCCL_NET_GDR_READ", Default: "by GPU",
		Doc:   "1: with GPUDirect RDMA, NICs also send from the GPU's memory. 0: outgoing data passes through the host's. It is 1 from Ampere on, with NVLink, or for a lone GPU.",
		apply: field(func(c *Config) *int { return &c.RDMA.GPURead }, parseGPURead),
	},
	{
		Name: "NCCL_CROSS_NIC", Default: "2",
		Doc:   "0: a ring keeps to one NIC index on all hosts. 1: it need not. 2: it does unless crossing is faster.",
		apply: field(func(c *Config) *int { return &c.CrossNIC }, intUpTo(2)),
	},
	{
		Name: "NCCL_DEBUG", Default: "`WARN`",
		Doc:   "`WARN` or `VERSION` logs warnings; `INFO` or `ABORT` adds each link and each setting passed over; `TRACE` logs everything; `ERROR`, `NONE` or `OFF` drops warnings.",
		apply: applyDebug,
	},
	{
		Name: "NCCL_DEBUG_FILE", Default: "standard error",
		Doc:   "The file that the log is appended to. `%h` is the host name, `%p` the process id.",
		apply: field(func(c *Config) *string { return &c.DebugFile }, parseText),
	},
	confFile,
}
