// Zero-copy. Before its steps, a lane offers each mapped partner the addresses
// of the buffers that the partner may use; after them, it waits until the
// partner has finished with them.
#pragma once
#include "block.cuh"

// view returns where a link's peer sees one of our buffers, or 0. An entry of
// a view table is the distance to the peer's mapping, plus one.
INLINE u64 view(const Link& link, const char* buffer, u64 entry, bool peer_accessible) {
  if (link.flags & SAME_DEVICE || (link.flags & SAME_PROCESS && peer_accessible)) return (u64)buffer;
  return entry ? (u64)buffer + entry - 1 : 0;
}

INLINE void offer(const Args& a, Link& link, u32 lends) {
  u32 number = ++link.n.offers, index = &link - links(a);
  u64 src = view(link, a.src, a.src_views ? a.src_views[index] : 0, a.flags & SRC_PEER_ACCESSIBLE);
  u64 dst = view(link, a.dst, a.dst_views ? a.dst_views[index] : 0, a.flags & DST_PEER_ACCESSIBLE);
  src = lends >> INPUT & 1 ? src : 0, dst = lends >> OUTPUT & 1 ? dst : 0;
  Offer* mine = &link.out->offers[number % 2];
  store_relaxed(&mine->src, stamp(src, number));
  store_relaxed(&mine->dst, stamp(dst, number));
  store_relaxed(&mine->tag, stamp(call_tag(), number));
  link.lent = (src != 0) << INPUT | (dst != 0) << OUTPUT;
  // Our offer also says that we may enter the peer's buffers. Either a failing
  // peer sees it and waits for us, or we see that it has closed: see reclaim.
  fence_sequential();
}

// On success link.peer holds the peer's views.
INLINE bool take_offer(const Args& a, Link& link) {
  u32 number = link.n.offers;
  const Offer* theirs = &link.in->offers[number % 2];
  for (Patience patience{a.status}; patience.lasts_for(link.rank);) {
    u64 tag, src, dst, pad;
    load_line(&theirs->tag, tag, src);
    load_line(&theirs->dst, dst, pad);
    if (load_acquire(&link.in->closed)) break;
    if (!stamped(tag, number) || !stamped(src, number) || !stamped(dst, number)) continue;
    if (tag != stamp(call_tag(), number)) return report(a.status, MISMATCH, link.rank);
    link.peer[0] = src >> 8, link.peer[1] = dst >> 8;
    return true;
  }
  return report(a.status, ABORTED, link.rank);
}

// The whole block has finished its steps.
INLINE void give_back(const Args&, Link& link, u32) {
  if (link.peer[0] || link.peer[1]) store_release(&link.out->done, link.n.offers);
}

INLINE bool get_back(const Args& a, Link& link) {
  for (Patience patience{a.status}; link.lent && load_acquire(&link.in->done) != link.n.offers;) {
    if (!patience.lasts_for(link.rank)) return report(a.status, ABORTED, link.rank);
  }
  return true;
}

INLINE void withdraw(const Args&, Link& link, u32) {
  store_release(&link.out->closed, 1);
  fence_sequential();
}

// reclaim takes our buffers back after withdraw. A peer that has entered is
// waited out, unless the host abandons it: a dead process never leaves.
INLINE bool reclaim(const Args& a, Link& link) {
  u32 number = link.n.offers;
  if (!link.lent || !stamped(load_acquire(&link.in->offers[number % 2].tag), number)) return true;
  for (Patience patience{a.status, ABANDON}; patience.lasts();) {
    if (load_acquire(&link.in->done) == number || load_acquire(&link.in->closed)) return true;
  }
  return false;
}

// exchange tells each mapped partner something, and only then awaits each: a
// thread may serve several. Every thread learns whether all answered.
template <void tell(const Args&, Link&, u32 lends), bool await(const Args&, Link&)>
INLINE bool exchange(const Args& a, const Channel& c) {
  bool ok = true;
#pragma unroll
  for (int awaiting = 0; awaiting < 2; awaiting++) {
#pragma unroll 1
    for (u32 i = thread_index(); i < c.code->partners; i += thread_count()) {
      Link& link = links(a)[c.partners()[i].link];
      if (link.flags & MAPPED) awaiting ? void(ok &= await(a, link)) : tell(a, link, c.partners()[i].lends);
    }
  }
  return !__syncthreads_or(!ok);
}

// all_exposed tells every thread whether every buffer that the plan would expose is so.
INLINE bool all_exposed(const Args& a, const Channel& c) {
  bool all = true;
#pragma unroll 1
  for (u32 i = thread_index(); i < c.code->partners; i += thread_count()) {
    const Partner partner = c.partners()[i];
    const Link& link = links(a)[partner.link];
    all &= link.lent == partner.lends && ((link.peer[0] != 0) << INPUT | (link.peer[1] != 0) << OUTPUT) == partner.borrows;
  }
  return !__syncthreads_or(!all);
}
