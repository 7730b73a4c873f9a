//go:build race

package kernels

import (
	"runtime"
	"unsafe"
)

// tellRaceDetector reports the memory that the assembly touches for p.
func (r *Reducer) tellRaceDetector(p *Pass) {
	for i, src := range p.Srcs {
		runtime.RaceReadRange(unsafe.Pointer(&src[0]), p.Count*r.srcType(p, i).Size())
	}
	for _, dst := range p.Dsts {
		runtime.RaceWriteRange(unsafe.Pointer(&dst[0]), p.Count*r.dstType(p).Size())
	}
}
