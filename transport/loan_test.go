package transport_test

import (
	"bytes"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/p2p"
	"github.com/goccl/goccl/transport/shm"
)

type loans struct{ lender, borrower transport.Mapper }

func newLoans(t *testing.T, tr transport.Transport) loans {
	a, b := newCouple(t, tr).hostLinks(t, slotBytes)
	return loans{a.(transport.Mapper), b.(transport.Mapper)}
}

func eachMapper(t *testing.T, test func(*testing.T, loans)) {
	for _, tr := range []transport.Transport{p2p.Transport{}, shm.Transport{}} {
		t.Run(tr.Kind().String(), func(t *testing.T) { test(t, newLoans(t, tr)) })
	}
}

func shareable(t *testing.T, n int) []byte {
	mem, err := hostmem.Alloc(n)
	must(t, err)
	t.Cleanup(func() { must(t, hostmem.Free(mem)) })
	return mem
}

// lend returns the borrower's views, and leaves it inside.
func (l loans) lend(t *testing.T, src, dst []byte) (srcView, dstView []byte) {
	t.Helper()
	offer, err := l.lender.Signals().Reserve(transport.OfferBytes)
	must(t, err)
	srcLent, dstLent, err := l.lender.Offer(offer, src, dst)
	must(t, err)
	must(t, l.lender.Signals().Commit(1))

	offer, err = l.borrower.Signals().Peek(1, transport.OfferBytes)
	must(t, err)
	if l.borrower.Guard().Enter(); l.borrower.Guard().Revoked() {
		t.Fatal("revoked from the start")
	}
	srcView, dstView, err = l.borrower.Accept(offer)
	must(t, err)
	l.borrower.Signals().Release()
	if srcLent != (srcView != nil) || dstLent != (dstView != nil) {
		t.Fatalf("lent src %v and dst %v, but borrowed %d and %d bytes", srcLent, dstLent, len(srcView), len(dstView))
	}
	return srcView, dstView
}

func (l loans) end(t *testing.T) {
	t.Helper()
	l.borrower.Guard().Leave()
	must(t, l.lender.Settle())
}

func TestBorrowerSeesTheLendersMemory(t *testing.T) {
	eachMapper(t, func(t *testing.T, l loans) {
		const n = 5000
		regions := [][]byte{shareable(t, 4*n), shareable(t, 4*n), shareable(t, 4*n)}
		for i := range uint64(18) {
			src, dst := regions[i%3][i:][:n], regions[i/3%3][3*n-i:][:n]
			copy(src, payload(i, n))
			srcView, dstView := l.lend(t, src, dst)
			copy(dstView, srcView)
			if l.end(t); !bytes.Equal(dst, payload(i, n)) {
				t.Fatalf("loan %d: the borrower's copy did not reach dst", i)
			}
		}
	})
}

func TestOnlyAllocatedMemoryCrossesProcesses(t *testing.T) {
	l := newLoans(t, shm.Transport{})
	if src, dst := l.lend(t, make([]byte, 8), shareable(t, 8)); src != nil || dst == nil {
		t.Errorf("borrowed src %v and dst %v, want only dst", src, dst)
	}
	l.end(t)
}

func mappings(t *testing.T) int {
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	return strings.Count(string(maps), "memfd:goccl")
}

// A new allocation usually has the address of the one just freed.
func TestFreedMemoryIsNeitherSeenNorKept(t *testing.T) {
	eachMapper(t, func(t *testing.T, l loans) {
		before := mappings(t)
		for i := range uint64(200) {
			mem, err := hostmem.Alloc(100)
			must(t, err)
			copy(mem, payload(i, 100))
			if view, _ := l.lend(t, mem, mem); !bytes.Equal(view, payload(i, 100)) {
				t.Fatalf("loan %d shows other memory", i)
			}
			l.end(t)
			must(t, hostmem.Free(mem))
		}
		if kept := mappings(t) - before; kept > 3 {
			t.Errorf("%d mappings are kept", kept)
		}
	})
}

func TestReclaimWaitsForALivingBorrower(t *testing.T) {
	eachMapper(t, func(t *testing.T, l loans) {
		dst := shareable(t, 100)
		_, view := l.lend(t, dst, dst)
		left := make(chan struct{})
		go func() {
			defer close(left)
			for !l.borrower.Guard().Revoked() {
				view[0]++
			}
			time.Sleep(5 * time.Millisecond)
			view[1] = 1
			l.borrower.Guard().Leave()
		}()
		l.lender.Guard().Revoke()
		must(t, l.lender.Reclaim(dst))
		clear(dst)
		if <-left; dst[0] != 0 || dst[1] != 0 {
			t.Error("the borrower wrote after Reclaim")
		}
		if l.lender.Guard().Revoked() {
			t.Error("revoking affects the other direction")
		}
	})
}

func TestFrozenBorrowersWriteInVain(t *testing.T) {
	const from, to = 100, 9000
	mem := shareable(t, 20_000)
	dst := mem[from:to]
	frozen := []loans{newLoans(t, shm.Transport{}), newLoans(t, shm.Transport{})}
	var views [][]byte
	for _, l := range frozen {
		_, view := l.lend(t, dst, dst)
		views = append(views, view)
	}
	want := payload(0, len(mem))
	copy(mem, want)
	for i, l := range frozen {
		l.lender.Guard().Revoke()
		must(t, l.lender.Reclaim(dst))
		// The owner goes on using what lies beside dst.
		mem[i]++
		want[i]++
	}
	for i, view := range views {
		if clear(view); !frozen[i].borrower.Guard().Revoked() {
			t.Error("the borrower does not learn of the revocation")
		}
	}
	if !bytes.Equal(mem, want) {
		t.Error("the lender's memory has changed")
	}
	l := newLoans(t, shm.Transport{})
	if src, _ := l.lend(t, dst, dst); src != nil {
		t.Error("pages that peers cannot see were lent again")
	}
}
