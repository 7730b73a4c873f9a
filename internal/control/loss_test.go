package control

import "testing"

// Rank 2 has been cut off, and the network heals just after it has given rank 0 up.
func TestRankBackFromSilenceCannotPutOthersOut(t *testing.T) {
	t.Parallel()
	j := startJob(t, 3)
	for _, p := range j.planes[:2] {
		p.mu.Lock()
		for l := range p.links {
			if l.peer == 2 {
				l.missed = doomedBeats - 1
			}
		}
		p.mu.Unlock()
	}
	stray := j.planes[2]
	stray.mu.Lock()
	stray.accuseLocked(0, "silent")
	stray.mu.Unlock()
	j.wantFailed(Lost, 2, 0, 1)
	if got, err := j.planes[1].Ask(testContext(t), 0, []byte("here")); string(got) != "here 0" {
		t.Fatalf("got %q, %v", got, err)
	}
	if cause, expelled := j.planes[0].Expelled(); expelled {
		t.Fatal(cause)
	}
}
