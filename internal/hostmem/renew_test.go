package hostmem

import (
	"bytes"
	"testing"
)

func TestRenewSharesAWholeAllocationAgain(t *testing.T) {
	mem, old, frozen := allocate(t, 8*pageSize+5)
	want := bytes.Repeat([]byte{1, 2, 3}, len(mem))[:len(mem)]
	must(t, old.Detach(mem[pageSize:3*pageSize]))
	copy(mem, want)
	for _, part := range [][]byte{nil, mem[1:], mem[:len(mem)-1]} {
		if must(t, Renew(part)); new(Finder).Find(mem) != nil || !AnyDetached() {
			t.Fatalf("%d bytes of %d have renewed the allocation", len(part), len(mem))
		}
	}
	must(t, Renew(mem))
	renewed := new(Finder).Find(mem)
	if renewed == nil || renewed.ID == old.ID || AnyDetached() || !FreedByOwner(frozen) {
		t.Fatalf("the region %+v has become %+v", old, renewed)
	}
	peer, err := Map(renewed.File)
	must(t, err)
	if clear(Data(frozen)); !bytes.Equal(mem, want) || !bytes.Equal(peer[:len(mem)], want) {
		t.Error("the contents have changed")
	}
	if peer[pageSize]++; mem[pageSize] == want[pageSize] {
		t.Error("a peer's write does not arrive")
	}
	must(t, Unmap(peer))
	must(t, Free(mem))
}
