package planner

import (
	"encoding/json"
	"testing"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels"
)

// Any layout that passes its check can be planned for.
func FuzzLayoutOfAPeer(f *testing.F) {
	const seats = 2
	const machine = `<system version=\"1\"><cpu numaid=\"0\"><pci busid=\"01:00.0\"><gpu dev=\"0\"/></pci><pci busid=\"02:00.0\"><gpu dev=\"1\"/></pci>` +
		`<pci busid=\"03:00.0\"><nic><net name=\"mlx5_0\" speed=\"100000\" port=\"1\" gdr=\"1\"/></nic></pci></cpu></system>`
	for _, rest := range []string{
		`"Seats":[{},{}],"Networked":true,"Rings":[{"Seats":[1,0],"In":-1,"Out":-1}],"Chains":[[0,1]],"Owners":[1]`,
		`"Seats":[{"GPU":"0000:01:00.0"},{"GPU":"0000:02:00.0"}],"Networked":true,"Rings":[{"Seats":[0,1]}],"Owners":[0,1]`,
		`"Seats":[{"GPU":"0000:01:00.0"},{"GPU":"0000:02:00.0"}],"Networked":true,"Rings":[{"Seats":[0,1],"In":-1,"Out":-1}],"Owners":[0]`,
		`"Seats":[{},{}],"Rings":[{"Seats":[0,1]}]`,
		`"Seats":[{},{}],"Rings":[{"Seats":[0,2],"In":5}],"Owners":[-1]`,
	} {
		f.Add([]byte(`{"XML":"` + machine + `",` + rest + `}`))
	}
	cfg, err := config.Parse(func(string) (string, bool) { return "", false })
	if err != nil {
		f.Fatal(err)
	}
	members := make([]Member, 2*seats)
	for rank := range members {
		m := MemberOf(cfg)
		m.Machine, m.Host, m.Process, m.RDMABytes = uint64(rank/seats), uint64(rank/seats), uint64(rank), 1<<30
		members[rank] = m
	}
	job, err := NewJob(members)
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		l := new(Layout)
		if json.Unmarshal(text, l) != nil || l.Open() != nil || l.Check(job, 0) != nil {
			return
		}
		choice := ForHost(job, Wiring{l, l}).Choose(&Request{Count: 1 << 20, Type: kernels.Float32, Op: kernels.Sum})
		if choice.Option != nil && len(choice.Option.Plan(0).Peers()) == 0 {
			t.Fatal("the plan meets nobody")
		}
	})
}
