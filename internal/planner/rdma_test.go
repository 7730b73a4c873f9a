package planner

import (
	"testing"

	"github.com/goccl/goccl/internal/config"
)

// rdmaJob has a host for each rank.
func rdmaJob(t *testing.T, rdmaBytes ...int64) (*Job, Wiring) {
	cfg, err := config.Parse(func(string) (string, bool) { return "", false })
	if err != nil {
		t.Fatal(err)
	}
	var members []Member
	var wiring Wiring
	for rank, bytes := range rdmaBytes {
		m := MemberOf(cfg)
		m.Host, m.Process, m.RDMABytes = uint64(rank), uint64(rank), bytes
		members, wiring = append(members, m), append(wiring, plainLayout(1))
	}
	j, err := NewJob(members)
	if err != nil {
		t.Fatal(err)
	}
	return j, wiring
}

func TestRDMAIsExpectedWhereBothEndsHaveIt(t *testing.T) {
	j, wiring := rdmaJob(t, 1<<40, 1<<40, 0)
	if got := [2]config.Transports{j.Expected(0, 1, false), j.Expected(0, 2, false)}; got != [2]config.Transports{config.IB, config.TCP} {
		t.Errorf("got %v", got)
	}
	if m := ForHost(j, wiring).model; m.scratch != hostScratch || m.hostRates(0).Link(1).Message >= m.hostRates(0).Link(2).Message {
		t.Errorf("the scratch is %+v, and the links cost %+v and %+v", m.scratch, m.hostRates(0).Link(1), m.hostRates(0).Link(2))
	}
}

func TestTheLowestLockLimitShrinksEveryRanksLinks(t *testing.T) {
	const limit = 6 << 20
	j, wiring := rdmaJob(t, 1<<40, limit)
	gpus := []GPU{{UUID: [16]byte{1}, ResidentBlocks: 32}, {UUID: [16]byte{2}, ResidentBlocks: 32}}
	host, device := ForHost(j, wiring).model, ForDevice(j, gpus, wiring).model
	if sum := host.budget + host.transferBudget + 2*(device.budget+device.transferBudget); sum > limit || sum < limit*9/10 {
		t.Errorf("links may take %d bytes of %d", sum, limit)
	}
}
