package comm

import (
	"testing"

	"github.com/goccl/goccl/internal/planner"
)

func TestLinksThatFallBackGetOnlyWhatIsLeft(t *testing.T) {
	f, left := newFamily(0, -1), planner.ScratchBytes-planner.HostScratchBytes()
	if f.takeHost(left+1) || !f.takeHost(left) || f.takeHost(1) {
		t.Errorf("the family has given out %+v", f.taken)
	}
	if f.giveBack(planner.Allowance{Host: 1}); !f.takeHost(1) {
		t.Error("what was given back is lost")
	}
}
