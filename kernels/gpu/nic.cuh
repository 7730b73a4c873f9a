// Zero-copy through a NIC. The link's relay may send chunks straight from our
// input, and have the peer's land in our output. Messages are still counted and
// signed, and no step waits for the peer's choice. layout.go has the words.
#pragma once
#include "block.cuh"

constexpr i64 OUTBOX_UNIT = 1 << 16;
constexpr u64 ALL_RETURNED = ~0ull;

// In Link::lent these loans lie above those to a mapped peer, since they skip no step.
constexpr u32 NIC_SHIFT = 4;
INLINE bool lent_to_nic(const Link& link, u32 buffer) { return link.lent >> NIC_SHIFT >> buffer & 1; }

// A barrier must follow.
INLINE void lend_to_nics(const Args& a, const Channel& c) {
#pragma unroll 1
  for (u32 i = thread_index(); i < c.code->partners; i += thread_count()) {
    const Partner partner = c.partners()[i];
    Link& link = links(a)[partner.link];
    if (!(link.flags & NIC)) continue;
    u32 src = a.src_views ? a.src_views[partner.link] : 0, dst = a.dst_views ? a.dst_views[partner.link] : 0;
    link.lent = (partner.lends & ((src & 1 << INPUT) | (dst & 1 << OUTPUT))) << NIC_SHIFT;
    if (!lent_to_nic(link, OUTPUT)) continue;
    store_line(&link.out->target, (u64)a.dst, a.count * a.size);
    store_release(&link.out->target_tag, stamp(call_tag(), 1));
  }
}

// recall_from_nics returns once the NICs have read all that we have sent or, after
// a failure, once their queue pairs are gone. Every thread learns which.
INLINE bool recall_from_nics(const Args& a, const Channel& c, bool ok) {
#pragma unroll 1
  for (u32 i = thread_index(); i < c.code->partners; i += thread_count()) {
    const Link& link = links(a)[c.partners()[i].link];
    for (Patience patience{a.status}; link.lent >> NIC_SHIFT;) {
      u64 returned = load_acquire(&link.out->returned);
      if (returned == ALL_RETURNED || (ok && returned == link.n.sent)) break;
      if (!ok) store_relaxed(&link.out->closed, 1), patience.level = ABANDON;
      if (patience.lasts()) continue;
      if (!ok) break;
      ok = report(a.status, ABORTED, link.rank);
    }
  }
  return !__syncthreads_or(!ok);
}
