package comm

import (
	"context"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// Short calls of a group that are alike are packed into scratch, and go as one.
// Each of its parts, be it one or one for each rank, joins that part of all the calls.

const (
	// fusedBytes is the size up to which copying a call twice costs less than making it.
	fusedBytes = 128 << 10
	// fusedParts bounds the calls times the ranks, where each rank has a part.
	fusedParts = 2048
	// pieceAlign keeps each call in the fused buffer aligned for wide loads.
	pieceAlign = 16
	// A warp copies a piece, so longer ones are cut up.
	pieceBytes = 4 << 10
)

func padded(bytes int) int { return (bytes + pieceAlign - 1) &^ (pieceAlign - 1) }

// fused reports whether the signature stands for several calls.
func (s *signature) fused() bool { return s.Kind <= callKind(plan.Collectives) && s.Detail != 0 }

// parts returns how many parts the longer buffer of a collective has.
func (c *Comm) parts(kind callKind) int {
	if kind.collective().Parted() {
		return c.size
	}
	return 1
}

// fuse returns how many of the first calls go as one. If several do, it turns
// the first signature into theirs.
func (c *Comm) fuse(sigs []signature, room int) int {
	sig := &sigs[0]
	// On the host the others gain more by overlapping.
	if len(sigs) == 1 || c.size == 1 || sig.Kind != kindAllReduce && (!sig.Device || sig.Kind > callKind(plan.Collectives)) {
		return 1
	}
	parts := c.parts(sig.Kind)
	if parts > 1 {
		sigs = sigs[:min(len(sigs), fusedParts/parts)]
	}
	if sig.Kind == kindAllToAll { // never in place
		room /= 2
	}
	n, bytes, detail := 0, 0, uint64(1)
	for ; n < len(sigs); n++ {
		s := &sigs[n]
		more := parts * padded(s.bytes()/parts)
		if s.Kind != sig.Kind || s.Op != sig.Op || s.Type != sig.Type || s.Root != sig.Root || s.bytes() > fusedBytes || bytes+more > room {
			break
		}
		bytes, detail = bytes+more, mix(detail, uint64(s.Count))
	}
	if n < 2 || bytes == 0 {
		return 1
	}
	sig.Count, sig.Detail = int64(bytes/sig.Type.Size()), detail|1
	return n
}

func (g *gpuSide) fusionBytes() int { return g.planner.FusionBytes() }

func (g *gpuSide) fused(ctx context.Context, calls []Call, sig *signature) error {
	if g.scratch.Ptr == 0 {
		if err := g.allocateScratch(); err != nil {
			return err
		}
	}
	parts := g.comm.parts(sig.Kind)
	stride := sig.bytes() / parts
	dst, src, dstParts, srcParts := g.scratch, g.scratch, parts, parts
	switch own := cuda.Ptr(g.comm.rank * stride); sig.Kind {
	case kindAllGather, kindGather:
		src.Ptr, srcParts = src.Ptr+own, 1
	case kindReduceScatter, kindScatter:
		dst.Ptr, dstParts = dst.Ptr+own, 1
	case kindAllToAll:
		dst.Ptr += cuda.Ptr(sig.bytes())
	}
	g.pieces = g.pieces[:0]
	at := 0
	for i := range calls {
		k := &calls[i]
		bytes := max(k.dst.size()/dstParts, k.src.size()/srcParts)
		for part := range parts {
			for from := 0; from < bytes; from += pieceBytes {
				g.addPiece(k, part*bytes+from, gpu.Piece{Offset: uint64(part*stride + at + from), Bytes: uint64(min(pieceBytes, bytes-from))})
			}
		}
		at += padded(bytes)
	}
	return g.launch(ctx, sig, nil, &dst, &src, g.pieces)
}

// addPiece adds the piece that starts so far into those of a call's buffers that reach there.
func (g *gpuSide) addPiece(k *Call, from int, p gpu.Piece) {
	if from < k.src.size() {
		p.Src = uint64(k.src.address) + uint64(from)
	}
	// What a copy in place leaves where it is, it does not write.
	if to := k.dst.address + uintptr(from); from < k.dst.size() && (k.op != 0 || to-k.src.address >= uintptr(k.src.size())) {
		p.Dst = uint64(to)
	}
	if p.Src != 0 || p.Dst != 0 {
		g.pieces = append(g.pieces, p)
	}
}

// allocateScratch sets Info.Base if the memory is devmem's, which peers can map
// but which comes only in large units.
func (g *gpuSide) allocateScratch() (err error) {
	const unit = 2 << 20
	device := g.engine.Load()
	if g.fusionBytes()%unit != 0 {
		g.scratch.Ptr, err = device.Reserve(g.fusionBytes())
		return err
	}
	region, err := devmem.Alloc(device.GPU.Device, g.fusionBytes())
	if err == nil {
		g.scratch.Ptr, g.scratch.Info.Base = region.Ptr, region.Ptr
	}
	return err
}
