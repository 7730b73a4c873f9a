package control

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// twoHosts runs in new user, network and mount namespaces. Both hosts have a docker0 at
// one address, listed first, and on the first host the name "head" is 127.0.1.1.
const twoHosts = `
set -e
common() {
	ip link set lo up
	ip link add docker0 index 2 type veth peer name dead index 3
	ip addr add 172.17.0.1/16 dev docker0
	ip link set docker0 up
	echo "$1 head" >"$DIR/hosts$1"
	mount --bind "$DIR/hosts$1" /etc/hosts
}
ranks() { for spec; do env "$spec" "$TEST" & done; wait; }
if [ "$1" = second ]; then
	common 10.9.0.1
	ip link add eth0 index 9 type veth peer name eth0 netns "$PPID"
	ip addr add 10.9.0.2/24 dev eth0
	ip link set eth0 up
	echo >"$DIR/wired"
	ranks $SECOND
	exit
fi
common 127.0.1.1
if [ -n "$SECOND" ]; then
	mkfifo "$DIR/wired"
	unshare --net --mount sh "$0" second &
	read -r _ <"$DIR/wired"
	ip addr add 10.9.0.1/24 dev eth0
	ip link set eth0 up
fi
ranks $FIRST
`

func TestAcrossHosts(t *testing.T) {
	t.Parallel()
	namespaces := []string{"--user", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "sh"}
	probe := exec.CommandContext(t.Context(), "unshare", append(namespaces, "-c", "ip link add type veth")...)
	if out, err := probe.CombinedOutput(); err != nil {
		t.Skipf("needs unshare, ip and the right to make namespaces: %v: %s", err, out)
	}
	for name, c := range map[string]struct {
		onFirst int
		hide    string
		want    [2]string // the addresses of each host's ranks
	}{
		"no setting": {onFirst: 2, want: [2]string{"[10.9.0.1 172.17.0.1]", "[10.9.0.2 172.17.0.1]"}},
		"filtered":   {onFirst: 2, hide: "docker0", want: [2]string{"[10.9.0.1]", "[10.9.0.2]"}},
		"one host":   {onFirst: 4, want: [2]string{"[127.0.0.1]"}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			must(t, os.WriteFile(dir+"/script", []byte(twoHosts), 0o600))
			var specs []string
			for r := range 4 {
				spec := childSpec{Rank: r, Size: 4, Secret: "s", Address: "head:29500", Hide: c.hide, Brief: true}
				specs = append(specs, spec.variable())
			}
			cmd := exec.CommandContext(testContext(t), "unshare", append(namespaces, dir+"/script")...)
			cmd.Env = append(os.Environ(), "DIR="+dir, "TEST="+os.Args[0],
				"FIRST="+strings.Join(specs[:c.onFirst], " "), "SECOND="+strings.Join(specs[c.onFirst:], " "))
			out, err := cmd.CombinedOutput()
			for r := range specs {
				want := fmt.Sprintf("rank %d %s <nil>", r, c.want[r/c.onFirst])
				if err != nil || !strings.Contains(string(out), want) || strings.Contains(string(out), "failed") {
					t.Fatalf("want %q; got %v:\n%s", want, err, out)
				}
			}
		})
	}
}
