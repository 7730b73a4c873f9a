// A lane's message queue on one link. The sender writes a slot of the peer's
// inbox and its header; the receiver returns credit. Every poll is of the
// poller's own inbox.
#pragma once
#include "block.cuh"

constexpr u64 LINES_BIT = 1ull << 32;

// A line's flag is never 0, and recurs every 2^31 messages. Each slot is
// cleared twice in that time, so a stale line never looks current.
constexpr u32 SCRUB_PERIOD = 1u << 30;
INLINE u32 line_flag(u32 number) { return number | 1u << 31; }

INLINE char* line_slot(const Args& a, Inbox* inbox, u32 number) { return (char*)(inbox + 1) + number % DEPTH * a.line_bytes; }

INLINE char* bulk_slot(const Args& a, Inbox* inbox, u32 number) {
  return (char*)(inbox + 1) + (DEPTH * a.line_bytes + number % DEPTH * a.slot_bytes);
}

INLINE void scrub(char* lines, u32 bytes) {
#pragma unroll 1
  for (u32 at = 0; at < bytes; at += 16) store_line(lines + at, 0, 0);
  fence_sequential();
}

// await_room returns once the slot of our message `number` is free.
INLINE bool await_room(const Args& a, Link& link, u32 number, u32& credit) {
  for (Patience patience{a.status}; number - credit > DEPTH; credit = load_acquire(&link.in->credit)) {
    if (!patience.lasts_for(link.rank)) return report(a.status, ABORTED, link.rank);
  }
  if ((number - SCRUB_PERIOD / 2) % SCRUB_PERIOD < DEPTH) scrub(line_slot(a, link.out, number), a.line_bytes);
  return true;
}

INLINE bool await_tag(const Args& a, const Link& link, u32 number, u64& tag) {
  for (Patience patience{a.status}; !stamped(tag = load_acquire(&link.in->headers[number % DEPTH].tag), number);) {
    if (!patience.lasts_for(link.rank)) return report(a.status, ABORTED, link.rank);
  }
  return true;
}
