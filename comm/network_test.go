package comm_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

const (
	noIPv4 = "ip address del 10.77.0.$n/24 dev eth0"
	noIPv6 = "ip -6 address flush dev eth0"
)

func TestNetworksThatNeedNoSetting(t *testing.T) {
	for name, change := range map[string]func(*lab){
		"docker0 at one address and a dead end": func(*lab) {},
		"IPv4 alone":                            func(l *lab) { l.on(noIPv6, l.Hosts...) },
		"IPv6 alone":                            func(l *lab) { l.on(noIPv4, l.Hosts...) },
		// Host 1 meets rank 0 over IPv4, which host 2 lacks.
		"mixed families": func(l *lab) {
			l.on(noIPv4, l.Hosts[2])
			l.on("sed -i /^fd77/d /run/lab/host1.hosts", l.Switch)
		},
		"200 interfaces": func(l *lab) {
			l.on(`for i in $(seq 200); do
				echo "link add many$i index $((i + 1000)) up type bridge"
				echo "address add 10.78.$i.$n/24 dev many$i"
			done | ip -batch -`, l.Hosts[:2]...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, 3)
			change(l)
			allRight(l.startRanks("sum", 2, rendezvous))
		})
	}
}

func TestSocketSettingsAcrossHosts(t *testing.T) {
	l := newLab(t, 2)
	for _, env := range []string{
		"NCCL_COMM_ID=10.77.0.1:4000 MASTER_ADDR=host1",
		"NCCL_COMM_ID=[fd77::1]:4000 MASTER_ADDR=host1",
		"NCCL_SOCKET_NTHREADS=2 NCCL_NSOCKS_PERTHREAD=8",
		"GOCCL_ENCRYPT=1",
	} {
		allRight(l.startRanks("sum", 2, rendezvous+env))
	}
}

// closedSockets returns the connections that have lately ended on the hosts.
func (l *lab) closedSockets() (all string) {
	for _, h := range l.Hosts {
		out, err := h.Run(l.ctx, "ss -Htn state time-wait")
		if err != nil {
			l.t.Fatal(err)
		}
		all += out
	}
	return all
}

func TestFamilyIsObeyed(t *testing.T) {
	for family, addresses := range map[string][2]string{"AF_INET": {"10.77.0.", "fd77:"}, "AF_INET6": {"fd77:", "10.77.0."}} {
		l := newLab(t, 2)
		allRight(l.startRanks("sum", 1, rendezvous+"NCCL_SOCKET_FAMILY="+family))
		if used := l.closedSockets(); !strings.Contains(used, addresses[0]) || strings.Contains(used, addresses[1]) {
			t.Errorf("%s used:\n%s", family, used)
		}
	}
}

// sent returns how many bytes each host's eth0 has sent.
func (l *lab) sent() (bytes []int) {
	for _, h := range l.Hosts {
		n, err := h.Sent(l.ctx)
		if err != nil {
			l.t.Fatal(err)
		}
		bytes = append(bytes, n)
	}
	return bytes
}

func TestInterfaceNameIsObeyed(t *testing.T) {
	l := newLab(t, 2)
	l.on("ip link add fast0 type veth peer name fast0 netns host1", l.Hosts[0])
	l.on("ip address add 10.79.0.$n/24 dev fast0; ip link set fast0 up", l.Hosts...)
	allRight(l.startRanks("sum", 1, rendezvous+"NCCL_SOCKET_IFNAME=fast"))
	if sent := l.sent(); sent[0] > 100_000 {
		t.Errorf("eth0 carried %d bytes, which is more than a rendezvous", sent)
	}
	for _, p := range l.startRanks("sum", 1, rendezvous+"NCCL_SOCKET_IFNAME=ib0") {
		p.ends(false, `NCCL_SOCKET_IFNAME="ib0" matches none`, "eth0", "fast0")
	}
}

func TestNothingConnects(t *testing.T) {
	l := newLab(t, 2)
	for _, p := range l.startRanks("sum", 1, rendezvous+"NCCL_SOCKET_IFNAME=docker0,stub0") {
		p.ends(false, "172.17.0.1:", "192.168.77.", "no route to host")
	}
}

func TestHostsWithDifferentSecrets(t *testing.T) {
	l := newLab(t, 2)
	// With no token, hosts that share no home directory each make a key.
	ranks := l.startRanks("sum", 1, "MASTER_ADDR=host0 MASTER_PORT=29500", "HOME="+t.TempDir(), "HOME="+t.TempDir())
	ranks[1].ends(false, "different secret", "same GOCCL_TOKEN or key file")
}

func TestPortRangePassesAFirewall(t *testing.T) {
	if _, err := exec.LookPath("nft"); err != nil {
		t.Skip("needs nft")
	}
	l := newLab(t, 3)
	l.on(`nft 'table inet wall { chain in { type filter hook input priority 0
		iifname eth0 tcp flags syn / syn,ack tcp dport != 20000-20008 drop; }; }'`, l.Hosts...)
	// Every pair is linked at once, and the rendezvous lies in the range.
	const env = "MASTER_ADDR=host0 MASTER_PORT=20000 GOCCL_TOKEN=t NCCL_ALGO=TwoShot GOCCL_TRANSPORT=tcp GOCCL_PORT_RANGE=20000-20008"
	allRight(l.startRanks("sum", 4, env))
}

func TestHostThatDropsAllPackets(t *testing.T) {
	l := newLab(t, 3)
	ranks := l.startRanks("for ever", 1, rendezvous+"GOCCL_SILENCE_TIMEOUT=3s")
	for _, p := range ranks {
		p.awaitOutput("running")
	}
	l.on("ip link set port1 nomaster", l.Switch)
	ranks[0].ends(false, "blames rank 1", "silent for 3s")
	ranks[2].ends(false, "blames rank 1", "silent for 3s")
	ranks[1].ends(false, "silent for 3s")
}

func TestShortOutageIsSurvived(t *testing.T) {
	l := newLab(t, 2)
	l.on("ip link set port1 nomaster", l.Switch)
	ranks := l.startRanks("sum", 1, rendezvous)
	l.on("sleep 1; ip link set port1 master switch", l.Switch)
	allRight(ranks)
}

func TestHostNamesDoNotDecideSharedMemory(t *testing.T) {
	l := newLab(t, 2)
	var ranks []*process
	for rank, name := range []string{"twin", "container", "twin"} {
		env := fmt.Sprintf("RANK=%d WORLD_SIZE=3 NCCL_DEBUG=INFO NCCL_ALGO=OneShot %s", rank, rendezvous)
		rename := []string{"sh", "-ec", `hostname "$0"; exec "$@"`, name}
		ranks = append(ranks, l.start(l.Hosts[rank/2], env, append(rename, launched(t, "sum")...)...))
	}
	ranks[0].ends(true, "0 -> 1 via SHM", "0 -> 2 via NET/Socket")
	if strings.Contains(ranks[0].String(), "WARN") {
		t.Errorf("a link fell back:\n%s", ranks[0])
	}
}

func TestHostsSendNoMoreThanTheyMust(t *testing.T) {
	for _, test := range []struct {
		program        string
		hosts, perHost int
		buffers        float64
	}{
		{"large", 2, 4, 1},
		{"large bfloat16", 4, 1, 1.5}, // a ring's wide partial sums would make it 2.25
	} {
		l := newLab(t, test.hosts)
		allRight(l.startRanks(test.program, test.perHost, rendezvous))
		for host, sent := range l.sent() {
			if buffers := float64(sent) / largeBytes; buffers < test.buffers || buffers > 1.05*test.buffers {
				t.Errorf("%+v: host %d sent %.3f buffers", test, host, buffers)
			}
		}
	}
}

// The pods get the variables of the documented manifest, and their names appear late, as
// a headless Service's records do.
func TestKubernetesIndexedJob(t *testing.T) {
	page, err := os.ReadFile("../docs/clusters.md")
	if err != nil {
		t.Fatal(err)
	}
	field := func(name string) string {
		m := regexp.MustCompile(`(?m)^ +` + name + `: (\S+)`).FindSubmatch(page)
		if m == nil {
			t.Fatalf("the manifest has no %s", name)
		}
		return string(m[1])
	}
	env := ""
	for _, m := range regexp.MustCompile(`\{name: (\w+), value(?:: "(.*)"|From: .*)\}`).FindAllStringSubmatch(string(page), -1) {
		env += fmt.Sprintf(" %s=%s", m[1], cmp.Or(m[2], "from-a-secret"))
	}
	pods, _ := strconv.Atoi(field("completions"))
	l := newLab(t, pods)
	var ranks []*process
	for i, h := range l.Hosts {
		ranks = append(ranks, l.start(h, fmt.Sprint("HOME=/nowhere JOB_COMPLETION_INDEX=", i, env), launched(t, "sum")...))
	}
	l.on(fmt.Sprintf(`sleep 0.2; for f in /run/lab/*.hosts; do echo "10.77.0.1 %s-0.%s" >>"$f"; done`, field("job-name"), field("subdomain")), l.Switch)
	allRight(ranks)
}
