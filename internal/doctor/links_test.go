package doctor

import (
	"fmt"
	"testing"

	"github.com/goccl/goccl/topo"
)

func TestScheduleKeepsHostsApartAndReachesEveryRank(t *testing.T) {
	for _, test := range []struct{ ranks, hosts, pairs, mostRounds int }{
		{2, 1, 1, 1}, {8, 1, 28, 28}, {3, 3, 3, 3}, {7, 3, 5 + 8, 13}, {64, 1, 128, 128}, {8000, 1000, 28000 + 16000, 28 + 7*8},
	} {
		hostOf := make([]string, test.ranks)
		for rank := range hostOf {
			hostOf[rank] = fmt.Sprint(rank % test.hosts)
		}
		rounds, pairs, leaves := schedule(hostOf), map[pair]bool{}, map[int]bool{}
		for _, round := range rounds {
			busy := map[string]bool{}
			for _, p := range round {
				a, b := hostOf[p[0]], hostOf[p[1]]
				if busy[a] || busy[b] || p[0] == p[1] {
					t.Fatalf("%+v: the round %v", test, round)
				}
				if busy[a], busy[b], pairs[pair{min(p[0], p[1]), max(p[0], p[1])}] = true, true, true; a != b || test.hosts == 1 {
					leaves[p[0]], leaves[p[1]] = true, true
				}
			}
		}
		if len(pairs) != test.pairs || len(rounds) > test.mostRounds || len(leaves) != test.ranks {
			t.Errorf("%+v: %d pairs of %d ranks in %d rounds", test, len(pairs), len(leaves), len(rounds))
		}
	}
}

func TestSlowLinksAreNamed(t *testing.T) {
	for name, test := range map[string]struct {
		slow func(from, to int) bool
		want []string
	}{
		"none":           {func(int, int) bool { return false }, []string{"ok links: 24 links at 9.0 GB/s to 9.7 GB/s"}},
		"a host":         {func(from, to int) bool { return from/2 == 3 || to/2 == 3 }, []string{"fault links: every link from and to h3 is slow: at most 1.0 GB/s over ib"}},
		"a NIC, one way": {func(from, _ int) bool { return from == 5 }, []string{"fault links: every link from rank 5 (h2) is slow"}},
		"one link":       {func(from, to int) bool { return from == 0 && to == 2 }, []string{"fault links: the link from rank 0 (h0) to rank 2 (h1) is slow"}},
		"a host and a link": {func(from, to int) bool { return to/2 == 0 || from == 2 && to == 4 },
			[]string{"fault links: every link to h0 is", "fault links: the link from rank 2 (h1) to rank 4 (h2) is"}},
		"all": {func(int, int) bool { return true }, []string{"warning links: carry only 1.0 GB/s over ib, but mlx5_0 can carry 25.0 GB/s"}},
	} {
		t.Run(name, func(t *testing.T) {
			var links []Link
			for i := range 64 {
				if from, to := i/8, i%8; from != to && from%2 == to%2 {
					l := Link{From: from, To: to, FromHost: fmt.Sprint("h", from/2), ToHost: fmt.Sprint("h", to/2), Memory: "host", Transport: "ib", Path: betweenHosts}
					l.GBps = map[bool]float64{true: 1, false: 9 + float64(to)/10}[test.slow(from, to)]
					links = append(links, l)
				}
			}
			s := newServer(t)
			m, err := s.Detect(topo.Options{})
			s.Must(err)
			e := &exam{report: new(Report), machine: m}
			e.judge(links)
			expect(t, e.report, test.want...)
		})
	}
}
