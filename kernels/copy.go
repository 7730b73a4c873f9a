package kernels

// fusedCopyBytes is the size from which the reduction loop beats a memmove per destination.
const fusedCopyBytes = 8 << 10

// Copy copies src to the start of each of dsts, which are at least as long and
// are either src's own memory or apart from it. The first streamed of them get
// the hint of [Pass.Streamed]. Copy does not allocate.
func Copy(dsts [][]byte, src []byte, streamed int) {
	if len(dsts) == 1 && len(src) <= len(dsts[0]) && (len(src) < fusedCopyBytes || streamed <= 0 && len(src) <= pieceBytes) {
		move(dsts[0][:len(src)], src)
		return
	}
	for _, dst := range dsts {
		if len(dst) < len(src) {
			panic("kernels: a destination is shorter than the source")
		}
	}
	if len(src) >= fusedCopyBytes {
		copyLarge(dsts, src, streamed)
		return
	}
	for _, dst := range dsts {
		copy(dst, src)
	}
}

func copyLarge(dsts [][]byte, src []byte, streamed int) {
	if active == tierGo || len(dsts) == 0 {
		// A part of src stays in the cache from one destination to the next.
		const partBytes = 16 << 10
		for from := 0; from < len(src); from += partBytes {
			for _, dst := range dsts {
				copy(dst[from:], src[from:min(from+partBytes, len(src))])
			}
		}
		return
	}
	r := NewReducer(Uint8, Sum, 1) // the sum of one source is that source
	r.Reduce(&Pass{Dsts: dsts, Srcs: [][]byte{src}, Count: len(src), Streamed: streamed})
}
