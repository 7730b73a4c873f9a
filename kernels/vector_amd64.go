//go:build !noasm

package kernels

import "golang.org/x/sys/cpu"

func bestTier() tier {
	x := &cpu.X86
	switch {
	case !x.HasAVX2 || !x.HasF16C:
		return tierGo
	case x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL && x.HasBMI2:
		return tierAVX512
	}
	return tierAVX2
}

// reduceVector runs elements [from, to) of p, with no check, on r's kernel,
// which is not 0. It takes streamed, from 0 to len(p.Dsts), for p.Streamed.
//
//go:noescape
func reduceVector(r *Reducer, p *Pass, from, to, streamed int)
