//go:build !noasm && !race

package kernels

import "unsafe"

// longMoveBytes is the size from which the moves below make up for their slow start.
const longMoveBytes = 4 << 10

//go:noescape
func moveString(dst, src *byte, n int)

// moveHalves copies the two halves of n bytes side by side. n is a positive
// multiple of two cache lines.
//
//go:noescape
func moveHalves(dst, src *byte, n int)

// move copies between buffers of one length that are the same or apart.
func move(dst, src []byte) {
	if len(src) < longMoveBytes || active == tierGo {
		copy(dst, src)
		return
	}
	// A string move overwrites whole cache lines without first fetching them from
	// the core that read them last. It is fast on CPUs that have AVX-512, except
	// that AMD's crawl if dst lies just past src within a page.
	const pageBytes = 4 << 10
	past := (uintptr(unsafe.Pointer(&dst[0])) - uintptr(unsafe.Pointer(&src[0]))) % pageBytes
	if active == tierAVX512 && (past == 0 || past >= lineBytes) {
		moveString(&dst[0], &src[0], len(src))
		return
	}
	head := bytesToLine(dst)
	body := (len(src) - head) &^ (2*lineBytes - 1)
	copy(dst[:head], src)
	moveHalves(&dst[head], &src[head], body)
	copy(dst[head+body:], src[head+body:])
}
