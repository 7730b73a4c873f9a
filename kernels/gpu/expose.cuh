// Zero-copy. Before its steps, a lane offers each mapped partner the addresses
// of the buffers that the partner may use; after them, it waits until the
// partner has finished with them.
#pragma once
#include "block.cuh"

// stamp puts the low byte of a sequence number under a word. A word that is
// rewritten every few turns is then known to be current from itself alone.
INLINE u64 stamp(u64 word, u32 number) { return word << 8 | number % 256; }
INLINE bool stamped(u64 word, u32 number) { return (u8)word == (u8)number; }

// view returns where a link's peer sees one of our buffers, or 0. An entry of
// a view table is the distance to the peer's mapping, plus one.
INLINE u64 view(const Link& link, const char* buffer, u64 entry, bool peer_accessible) {
  if (link.flags & SAME_DEVICE || (link.flags & SAME_PROCESS && peer_accessible)) return (u64)buffer;
  return entry ? (u64)buffer + entry - 1 : 0;
}

// On entry link.peer holds our views.
INLINE void offer(const Args& a, Link& link) {
  u32 number = ++link.n.offers;
  Offer* mine = &link.out->offers[number % 2];
  store_relaxed(&mine->src, stamp(link.peer[0], number));
  store_relaxed(&mine->dst, stamp(link.peer[1], number));
  store_relaxed(&mine->tag, stamp(a.tag, number));
  link.lent = (link.peer[0] != 0) << INPUT | (link.peer[1] != 0) << OUTPUT;
  // Our offer also says that we may enter the peer's buffers. Either a failing
  // peer sees it and waits for us, or we see that it has closed: see reclaim.
  fence_sequential();
}

// On success link.peer holds the peer's views.
INLINE bool take_offer(const Args& a, Link& link) {
  u32 number = link.n.offers;
  const Offer* theirs = &link.in->offers[number % 2];
  for (Patience patience{a.status}; patience.lasts();) {
    u64 tag, src, dst, pad;
    load_line(&theirs->tag, tag, src);
    load_line(&theirs->dst, dst, pad);
    if (load_acquire(&link.in->closed)) break;
    if (!stamped(tag, number) || !stamped(src, number) || !stamped(dst, number)) continue;
    if (tag != stamp(a.tag, number)) return report(a.status, MISMATCH, link.rank);
    link.peer[0] = src >> 8, link.peer[1] = dst >> 8;
    return true;
  }
  return report(a.status, ABORTED, link.rank);
}

// The whole block has finished its steps.
INLINE void give_back(const Args&, Link& link) {
  if (link.peer[0] || link.peer[1]) store_release(&link.out->done, link.n.offers);
}

INLINE bool get_back(const Args& a, Link& link) {
  for (Patience patience{a.status}; link.lent && load_acquire(&link.in->done) != link.n.offers;) {
    if (!patience.lasts()) return report(a.status, ABORTED, link.rank);
  }
  return true;
}

INLINE void withdraw(const Args&, Link& link) {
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
