package comm

import (
	"fmt"

	"github.com/goccl/goccl/kernels"
)

// vet checks a call's arguments, and gives its signature. It replaces the
// buffers that this rank does not use by the zero Buffer.
func (c *Comm) vet(k *Call, sig *signature) error {
	// The commonest call costs a hundred nanoseconds in all, so it is let through first.
	if k.kind == kindAllReduce && k.dst.about == k.src.about && k.dst.count == k.src.count && k.dst.valid() &&
		kernels.Supports(k.dst.Type(), k.op) && !overlap(&k.dst, &k.src, 0) {
		*sig = signature{Kind: kindAllReduce, Count: int64(k.dst.count), Op: k.op, Type: k.dst.Type(), Device: k.dst.OnDevice()}
		return nil
	}
	if why := c.whyBad(k, sig); why != "" {
		return refuse(fmt.Sprintf("%v: %s", k.kind, why))
	}
	return nil
}

// neverInPlace is an offset at which no buffer starts within another.
const neverInPlace = -1 << 62

// overlap reports whether two buffers share memory, other than with part
// starting inPlace bytes into whole.
func overlap(whole, part *Buffer, inPlace int) bool {
	w, p := whole.Pointer(), part.Pointer()
	return p-w != uintptr(inPlace) && (p-w < uintptr(whole.size()) && part.count > 0 || w-p < uintptr(part.size()) && whole.count > 0)
}

func (c *Comm) whyBad(k *Call, sig *signature) string {
	*sig = signature{Kind: k.kind}
	hasDst, hasSrc, role := true, true, ""
	switch k.kind {
	case 0:
		return "it is the zero Call"
	case kindBarrier:
		return ""
	case kindBroadcast, kindScatter:
		hasSrc, role, sig.Root = c.rank == k.rank, "root", int32(k.rank)
	case kindReduce, kindGather:
		hasDst, role, sig.Root = c.rank == k.rank, "root", int32(k.rank)
	case kindSend, kindRecv:
		hasDst, hasSrc, role, sig.Kind = k.kind == kindRecv, k.kind == kindSend, "peer", kindSend
	}
	lead := &k.dst
	if !hasSrc {
		k.src = Buffer{}
	} else if !hasDst {
		k.dst, lead = Buffer{}, &k.src
	}
	sig.Type, sig.Device = lead.Type(), lead.OnDevice()
	switch {
	case role != "" && uint(k.rank) >= uint(c.size):
		return fmt.Sprintf("%s %d is not a rank of this job of %d", role, k.rank, c.size)
	case hasDst && !k.dst.valid():
		return "dst " + k.dst.whyInvalid()
	case hasSrc && !k.src.valid():
		return "src " + k.src.whyInvalid()
	case hasDst && hasSrc && k.dst.Type() != k.src.Type():
		return fmt.Sprintf("dst has type %v but src has type %v", k.dst.Type(), k.src.Type())
	case hasDst && hasSrc && k.dst.OnDevice() != k.src.OnDevice():
		return fmt.Sprintf("dst is in %s memory but src is in %s memory", k.dst.memory(), k.src.memory())
	case k.kind.reduces() && !kernels.Supports(sig.Type, k.op):
		return whyUnsupported(sig.Type, k.op)
	}
	sig.Op = k.op
	return c.whyMisshapen(k, sig, hasDst && hasSrc)
}

func whyUnsupported(t DataType, op Op) string {
	switch {
	case !op.Valid() && op.Kind() == Scaled:
		return fmt.Sprintf("the reduction %v has a factor that is not finite", op)
	case !op.Valid():
		return fmt.Sprintf("the reduction %v is unknown", op)
	case op.Bitwise():
		return fmt.Sprintf("the reduction %v is for integers, but the elements are %v", op, t)
	}
	return fmt.Sprintf("the reduction %v is for floating-point types, but the elements are %v", op, t)
}

// whyMisshapen checks the lengths of valid buffers, and how they overlap.
func (c *Comm) whyMisshapen(k *Call, sig *signature, both bool) string {
	whole, part, wholeName, partName := &k.dst, &k.src, "dst", "src"
	if k.kind == kindReduceScatter || k.kind == kindReduceScatterV || k.kind == kindScatter {
		whole, part, wholeName, partName = part, whole, partName, wholeName
	}
	total, inPlace := max(whole.count, part.count), 0
	switch k.kind {
	case kindAllGather, kindReduceScatter, kindGather, kindScatter:
		if part.count > maxCount/c.size || both && whole.count != c.size*part.count {
			return fmt.Sprintf("%s has length %d, which is not %d ranks times %s's length of %d", wholeName, whole.count, c.size, partName, part.count)
		}
		total, inPlace = c.size*part.count, c.rank*part.count
	case kindAllGatherV, kindReduceScatterV:
		if why := c.whyMiscounted("counts", k.counts, wholeName, whole); why != "" {
			return why
		}
		if k.counts[c.rank] != part.count {
			return fmt.Sprintf("%s has length %d, but counts[%d] is %d", partName, part.count, c.rank, k.counts[c.rank])
		}
		inPlace, sig.Detail = sum(k.counts[:c.rank]), hashCounts(k.counts)
	case kindAllToAllV:
		if why := c.whyUnexchangeable(k); why != "" {
			return why
		}
		total, inPlace = 0, neverInPlace
	default:
		if both && k.dst.count != k.src.count {
			return fmt.Sprintf("dst has length %d but src has length %d", k.dst.count, k.src.count)
		}
		if k.kind == kindAllToAll {
			if inPlace = neverInPlace; total%c.size != 0 {
				return fmt.Sprintf("dst and src have length %d, which %d ranks cannot share equally", total, c.size)
			}
		}
	}
	sig.Count = int64(total)
	switch {
	case !both:
	case inPlace == neverInPlace && overlap(whole, part, neverInPlace):
		return "dst and src overlap; it cannot be done in place"
	case inPlace != neverInPlace && overlap(whole, part, inPlace*sig.Type.Size()):
		return fmt.Sprintf("dst and src overlap in part; in place, %s starts at element %d of %s", partName, inPlace, wholeName)
	}
	return ""
}

func (c *Comm) whyUnexchangeable(k *Call) string {
	if why := c.whyMiscounted("dstCounts", k.counts, "dst", &k.dst); why != "" {
		return why
	}
	if why := c.whyMiscounted("srcCounts", k.srcCounts, "src", &k.src); why != "" {
		return why
	}
	if k.counts[c.rank] != k.srcCounts[c.rank] {
		return fmt.Sprintf("the rank's own part is %d in dstCounts but %d in srcCounts", k.counts[c.rank], k.srcCounts[c.rank])
	}
	return ""
}

func (c *Comm) whyMiscounted(name string, counts []int, bufferName string, b *Buffer) string {
	if len(counts) != c.size {
		return fmt.Sprintf("%s has %d entries for %d ranks", name, len(counts), c.size)
	}
	total := 0
	for rank, count := range counts {
		if total += count; uint(count) > maxCount || total > maxCount {
			return fmt.Sprintf("%s[%d] is %d", name, rank, count)
		}
	}
	if total != b.count {
		return fmt.Sprintf("%s add up to %d, but %s has length %d", name, total, bufferName, b.count)
	}
	return ""
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}
