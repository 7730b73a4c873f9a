// A lane's message queue on one link. The sender writes a slot of the peer's
// inbox and then its header; the receiver returns credit. Every poll is of the
// poller's own inbox.
#pragma once
#include "expose.cuh"

constexpr u64 LINES_BIT = 1ull << 63;

// A line's flag is never 0, and recurs every 2^31 messages. Each slot is
// cleared twice in that time, so a stale line never looks current.
constexpr u32 SCRUB_PERIOD = 1u << 30;

INLINE Port slot(const Args& a, Inbox* inbox, u32 number) {
  char* lines = (char*)(inbox + 1);
  if (a.flags & LINES) return {lines + number % DEPTH * a.line_bytes, number | 1u << 31};
  return {lines + DEPTH * a.line_bytes + number % DEPTH * a.slot_bytes, 0};
}

// Lines need no fence, and their header may go ahead of them, unless the host
// relays the link and so must know when the slot is complete.
INLINE bool unfenced(const Args& a) { return (a.flags & (LINES | FENCED)) == LINES; }

INLINE bool begin_receive(const Args& a, Link& link, Port& port, Signal& signal) {
  u32 number = ++link.n.received;
  u64 tag;
  for (Patience patience{a.status}; !stamped(tag = load_acquire(&link.in->headers[number % DEPTH].tag), number);) {
    if (!patience.lasts()) return report(a.status, ABORTED, link.rank);
  }
  if (tag != stamp(a.tag, number)) return report(a.status, MISMATCH, link.rank);
  port = slot(a, link.in, number);
  signal = {&link.out->credit, number};
  return true;
}

INLINE bool begin_send(const Args& a, Link& link, u32 bytes, Port& port, Signal& signal) {
  u32 number = ++link.n.sent;
  for (Patience patience{a.status}; number - link.n.credit > DEPTH; link.n.credit = load_acquire(&link.in->credit)) {
    if (!patience.lasts()) return report(a.status, ABORTED, link.rank);
  }
  port = slot(a, link.out, number);
  if ((number - SCRUB_PERIOD / 2) % SCRUB_PERIOD < DEPTH) {
    char* lines = (char*)(link.out + 1) + number % DEPTH * a.line_bytes;
    for (u32 at = 0; at < a.line_bytes; at += 16) store_line(lines + at, 0, 0);
    fence_sequential();
  }
  Header* header = &link.out->headers[number % DEPTH];
  signal = {&header->tag, stamp(a.tag, number)};
  if (a.flags & FENCED) store_relaxed(&header->bytes, a.flags & LINES ? LINES_BIT | (bytes + 7) / 8 * 16 : bytes);
  if (unfenced(a)) {
    store_relaxed(signal.at, signal.value);
    signal.at = nullptr;
  }
  return true;
}
