//go:build !noasm && !race

package kernels

// stringBytes is the size from which a string move makes up for its slow start.
const stringBytes = 4 << 10

//go:noescape
func moveString(dst, src *byte, n int)

// move copies between buffers of one length that are the same or apart. A string
// move overwrites whole cache lines without first fetching them from the core
// that read them last. It is fast on every CPU that has AVX-512.
func move(dst, src []byte) {
	if len(src) < stringBytes || active != tierAVX512 {
		copy(dst, src)
		return
	}
	moveString(&dst[0], &src[0], len(src))
}
