package config

import (
	"reflect"
	"strings"
	"testing"
	"time"
)

// lookup serves NAME=value entries.
func lookup(entries ...string) func(string) (string, bool) {
	return func(name string) (string, bool) {
		for _, entry := range entries {
			if value, ok := strings.CutPrefix(entry, name+"="); ok {
				return value, true
			}
		}
		return "", false
	}
}

func mustParse(t *testing.T, entries ...string) *Config {
	t.Helper()
	c, err := Parse(lookup(entries...))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("error %v, want one with %q", err, part)
		}
	}
}

func TestEmptyMeansUnset(t *testing.T) {
	want := mustParse(t)
	if want.Transports.String() != "p2p,shm,ib,tcp" || want.Algorithms[0] != AllAlgorithms ||
		want.Device != -1 || want.Silence != 10*time.Second || want.CrossNIC != 2 || want.HCAs.Set() {
		t.Errorf("defaults: %#v", want)
	}
	for _, empty := range []string{"", " \r", `""`} {
		got, err := Parse(func(string) (string, bool) { return empty, true })
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("all set to %q: %#v, %v", empty, got, err)
		}
	}
}

func TestValues(t *testing.T) {
	for entry, ok := range map[string]func(*Config) bool{
		"GOCCL_DEVICE=0":             func(c *Config) bool { return c.Device == 0 },
		"NCCL_DEVICE=3":              func(c *Config) bool { return c.Device == -1 },
		"NCCL_MAX_CTAS=0x10":         func(c *Config) bool { return c.MaxCTAs == 16 },
		"NCCL_CROSS_NIC= '0'\r":      func(c *Config) bool { return c.CrossNIC == 0 },
		"GOCCL_SILENCE_TIMEOUT=1.5":  func(c *Config) bool { return c.Silence == 1500*time.Millisecond },
		"GOCCL_SILENCE_TIMEOUT=2m":   func(c *Config) bool { return c.Silence == 2*time.Minute },
		"NCCL_P2P_LEVEL=nvl":         func(c *Config) bool { return c.P2PLevel == "NVL" },
		"NCCL_P2P_LEVEL=2":           func(c *Config) bool { return c.P2PLevel == "PXB" },
		"NCCL_P2P_DISABLE=1":         func(c *Config) bool { return c.P2PLevel == "LOC" },
		"NCCL_NET_GDR_LEVEL=5":       func(c *Config) bool { return c.GDRLevel == "SYS" },
		"NCCL_COMM_ID=[::1]:4000":    func(c *Config) bool { return c.CommID == "[::1]:4000" },
		"NCCL_HOSTID=rack 1":         func(c *Config) bool { return c.HostID == "rack 1" },
		"GOCCL_TOKEN=abc\n":          func(c *Config) bool { return c.Token == "abc" },
		"NCCL_TOPO_FILE=a.xml":       func(c *Config) bool { return c.TopoFile == "a.xml" },
		"NCCL_TOPO_DUMP_FILE=b.xml":  func(c *Config) bool { return c.TopoDumpFile == "b.xml" },
		"NCCL_TOPO_DUMP_FILE_RANK=3": func(c *Config) bool { return c.TopoDumpRank == 3 },
		"NCCL_NET=AWS Libfabric":     func(c *Config) bool { return c.Transports == AllTransports && len(c.Notes) == 1 },
	} {
		if c := mustParse(t, entry); !ok(c) {
			t.Errorf("%q gave %#v", entry, c)
		}
	}
}

func TestMalformedValuesAreNamed(t *testing.T) {
	for _, entry := range []string{
		"GOCCL_TRANSPORT=udp", "GOCCL_TRANSPORT=,", "NCCL_P2P_DISABLE=2", "GOCCL_SHM_DISABLE=maybe", "NCCL_IB_DISABLE=x",
		"NCCL_P2P_LEVEL=near", "NCCL_NET_GDR_LEVEL=-1", "NCCL_CROSS_NIC=3", "GOCCL_DEVICE=-1", "NCCL_MAX_CTAS=1e99",
		"GOCCL_SILENCE_TIMEOUT=0", "GOCCL_SILENCE_TIMEOUT=NaN", "GOCCL_SILENCE_TIMEOUT=1m30", "NCCL_DEBUG=loud",
		"NCCL_COMM_ID=host", "NCCL_COMM_ID=:1", "NCCL_COMM_ID=host:0", "NCCL_COMM_ID=host:65536", "NCCL_COMM_ID=::1:80",
		"NCCL_IB_HCA=mlx5_0:x", "NCCL_IB_HCA==", "NCCL_SOCKET_IFNAME=eth*", "NCCL_HOSTID=a\x00b",
		"NCCL_ALGO=Rong", "NCCL_ALGO=Ring;Tree", "NCCL_ALGO=allreduse:Ring", "NCCL_ALGO=allreduce:",
		"NCCL_ALGO=^Ring,Tree,Direct", "NCCL_ALGO=broadcast:Rong", "NCCL_ALGO=Ring,^Tree", "NCCL_CONF_FILE=/no/such/file",
	} {
		name, _, _ := strings.Cut(entry, "=")
		_, err := Parse(lookup(entry))
		wantError(t, err, name)
	}
}

func TestTransports(t *testing.T) {
	for _, tc := range []struct {
		env  string
		want Transports
		why  string
	}{
		{"NCCL_SHM_DISABLE=1", P2P | IB | TCP, "NCCL_SHM_DISABLE=1"},
		{"NCCL_SHM_DISABLE=1 GOCCL_SHM_DISABLE=0", AllTransports, ""},
		{"NCCL_SHM_DISABLE=1 GOCCL_SHM_DISABLE=", P2P | IB | TCP, "NCCL_SHM_DISABLE=1"},
		{"NCCL_P2P_DISABLE=True NCCL_P2P_LEVEL=SYS", SHM | IB | TCP, "NCCL_P2P_DISABLE=True"},
		{"NCCL_P2P_LEVEL=0", SHM | IB | TCP, "NCCL_P2P_LEVEL=0"},
		{"NCCL_NET=socket", P2P | SHM | TCP, "NCCL_NET=socket"},
		{"NCCL_NET=IB NCCL_IB_DISABLE=2", P2P | SHM, "NCCL_IB_DISABLE=2, NCCL_NET=IB"},
		{"GOCCL_TRANSPORT=TCP,p2p", P2P | TCP, "GOCCL_TRANSPORT=TCP,p2p"},
		{"GOCCL_TRANSPORT=shm|ib", SHM | IB, "GOCCL_TRANSPORT=shm|ib"},
		{"GOCCL_TRANSPORT=shm NCCL_SHM_DISABLE=1", 0, "GOCCL_TRANSPORT=shm, NCCL_SHM_DISABLE=1"},
	} {
		c := mustParse(t, strings.Fields(tc.env)...)
		if why := c.WhyNot(AllTransports); c.Transports != tc.want || why != tc.why || c.WhyNot(tc.want) != "" {
			t.Errorf("%s: %v because %q, want %v because %q", tc.env, c.Transports, why, tc.want, tc.why)
		}
	}
}

func TestAlgorithms(t *testing.T) {
	for _, tc := range []struct {
		value string
		want  Algorithms
		notes int
	}{
		{"ring", Ring, 0},
		{"Direct", OneShot | TwoShot, 0},
		{"Tree, TwoShot;", Tree | TwoShot, 0},
		{"^Direct", Ring | Tree, 0},
		{"^Ring,^Tree", Direct, 0},
		{"^NVLS", AllAlgorithms, 0},
		{"NVLS", AllAlgorithms, 1},
		{"NVLSTree,Ring", Ring, 1},
		{"Ring;allreduce:Tree,OneShot", Tree | OneShot, 0},
		{"ring;AllReduce:^tree", Ring | Direct, 0},
		{"Tree;broadcast:Ring;allgather:PAT", Tree, 0},
		{"reduce:Ring", AllAlgorithms, 0},
	} {
		if c := mustParse(t, "NCCL_ALGO="+tc.value); c.Algorithms[0] != tc.want || len(c.Notes) != tc.notes {
			t.Errorf("%s: %v with notes %q, want %v", tc.value, c.Algorithms[0], c.Notes, tc.want)
		}
	}
}

func TestListsReachTheirCollectives(t *testing.T) {
	c := mustParse(t, "NCCL_ALGO=Tree;broadcast:Ring;ReduceScatter:Direct", "NCCL_PROTO=Reduce:LL")
	if c.Algorithms != [Collectives]Algorithms{Tree, Ring, Tree, Tree, Direct} ||
		c.Protocols != [Collectives]Protocols{AllProtocols, AllProtocols, Lines, AllProtocols, AllProtocols} {
		t.Errorf("algorithms %v, protocols %v", c.Algorithms, c.Protocols)
	}
}

func TestDeviceLists(t *testing.T) {
	ports := []struct {
		name string
		port int
	}{{"mlx5_0", 1}, {"mlx5_1", 1}, {"mlx5_1", 2}, {"mlx5_10", 1}, {"rxe0", 1}}
	for list, want := range map[string]string{
		"":                   "yyyyy",
		"mlx5_1":             "-yyy-",
		"=mlx5_0:1,mlx5_1:1": "yy---",
		"=mlx5_1::0:1, rxe0": "-yy-y",
		"^=mlx5_1,rxe0":      "y--y-",
		"^mlx5_1:2":          "yy-yy",
		"mlx5,^mlx5_0":       "-yyy-",
		"mlx5,^=mlx5_1":      "y--y-",
		"^mlx5_0,^mlx5_1":    "----y",
		"^":                  "-----",
	} {
		f := mustParse(t, "NCCL_IB_HCA="+list).HCAs
		for i, p := range ports {
			if got := f.Match(p.name, p.port); got != (want[i] == 'y') {
				t.Errorf("%q on %v: %v", list, p, got)
			}
		}
	}
	if f := mustParse(t, "NCCL_SOCKET_IFNAME=eth0:1").Interfaces; !f.Set() || !f.Match("eth0", 2) || f.Match("lo", 0) {
		t.Errorf("an interface's port is not ignored: %#v", f)
	}
}
