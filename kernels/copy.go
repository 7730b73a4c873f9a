package kernels

// Copy copies src to the start of each of dsts, which are at least as long and
// are either src's own memory or apart from it. The first streamed of them get
// the hint of [Pass.Streamed]. Copy does not allocate.
func Copy(dsts [][]byte, src []byte, streamed int) {
	for _, dst := range dsts {
		if len(dst) < len(src) {
			panic("kernels: a destination is shorter than the source")
		}
	}
	if len(src) > smallBytes {
		copyLarge(dsts, src, streamed)
		return
	}
	for _, dst := range dsts {
		move(dst[:len(src)], src)
	}
}

func copyLarge(dsts [][]byte, src []byte, streamed int) {
	if streamed = min(max(streamed, 0), len(dsts)); active == tierGo {
		streamed = 0
	}
	if streamed > 0 {
		r := NewReducer(Uint8, Sum, 1) // the sum of one source is that source
		r.Reduce(&Pass{Dsts: dsts[:streamed], Srcs: [][]byte{src}, Count: len(src), Streamed: streamed})
	}
	// A piece of src stays in the cache from one destination to the next.
	for from := 0; from < len(src); from += pieceBytes {
		to := min(from+pieceBytes, len(src))
		for _, dst := range dsts[streamed:] {
			move(dst[from:to], src[from:to])
		}
	}
}
