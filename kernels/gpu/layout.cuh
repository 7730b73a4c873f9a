// What the host and the kernel share. layout.go mirrors and documents it.
#pragma once
#include "memory.cuh"

constexpr u32 DEPTH = 4;

enum : u32 {  // Args::flags
  COUNTED = 1,
  NOTIFY = 2,
  SRC_PEER_ACCESSIBLE = 4,
  DST_PEER_ACCESSIBLE = 8,
  EXPOSE = 16,
  NEW_CALL = 32,
  PACK = 64,
  UNPACK = 128,
  DRAW_TILES = 256,
  NUMBERED = 512,
  NIC_LOANS = 1024,
};
enum : u32 { MAPPED = 1, SAME_PROCESS = 2, SAME_DEVICE = 4, NIC = 8 };  // Link::flags
enum : u32 { REDUCE, COPY, LEND, LAND };                       // Step::kind
enum : u32 { NO_BUFFER, INPUT, OUTPUT };                       // Operand::buffer
enum : u32 { ABORTED = 1, MISMATCH, OVERLAP, GONE };                // Status::fault
enum : u64 { ABORT = 1, ABANDON = 2 };                         // Status::abort
enum : u32 { INT8 = 1, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64 };
enum : u32 { FLOAT16 = UINT64 + 1, BFLOAT16, FLOAT32, FLOAT64, FLOAT8_E4M3, FLOAT8_E5M2 };
enum : u32 { SUM = 1, PROD, MIN, MAX, AVG, AND, OR, XOR, SCALED };

struct Header {
  u64 tag, length;  // each above the low byte of the message's number
};

struct Offer {
  u64 tag, src, dst;  // each above the low byte of the offer's number
  u64 pad;
};

struct Detour {
  u64 source, aim;
};

// The start of one lane's inbox. Only the peer writes it, but a relay sets `returned` in a stand-in.
struct Inbox {
  u64 credit;  // messages of ours that the peer has consumed
  u64 pad0[15];
  Header headers[DEPTH];
  Detour detours[DEPTH];
  Offer offers[2];
  u64 done;    // the last offer of ours that the peer has finished with
  u64 closed;  // the peer has failed, and has taken its buffers back
  u64 target, target_bytes, target_tag;
  u64 pad1[3];
  u64 returned;
  u64 pad2[15];
};

struct alignas(16) Counters {
  u32 sent, received, credit, offers;
  u64 read, written;
};

struct alignas(16) Link {
  Inbox *in, *out;
  Counters n;
  int rank;
  u32 flags;
  u32 lent;  // this launch: 1 << buffer for each of ours that the peer may use
  int outbox;
  u64 peer[2];  // this launch: the peer's input and output, or 0
};

struct alignas(16) Operand {
  int link;  // -1: local
  u32 block, step_block;
  u8 buffer, outgoing, ordinal, per_round;
};

struct alignas(16) Step {
  u16 kind, heeded;
  u32 lag, first_operand, srcs, dsts, wide;
  u8 partial, joins;
  u16 wave;
  u32 tickets;
};

// A channel's code: this, then its steps, operands and partners.
struct alignas(16) Program {
  u32 steps, operands, partners, max_lag, merged_first, merged_end, pad[2];
};

struct Status {  // in pinned host memory, followed by a bit for each rank that has left
  u64 abort;
  u64 pad0[15];
  u64 done;
  u64 fault, aborted;
};

struct Lane {
  u32 running, failed, calls, pad[5];
};

struct Partner {
  u32 link;
  u16 lends, borrows;  // 1 << buffer for each of ours that it uses, and the reverse
};

struct alignas(16) Piece {
  char *src, *dst;
  u64 offset, bytes;
};

struct Tally {
  u32 finished, arrived;
  u64 meetings;
};

struct Args {
  char *src, *dst;
  u64 count, block_len, tag;
  u64 rounds, first_round;
  char* programs;
  Link* links;
  Lane* lanes;
  Tally* tally;
  Status* status;
  const u64 *src_views, *dst_views;
  const u64* bounds;
  const Piece* pieces;
  u64 piece_count;
  u32 chunk_len, channels, program_bytes, cached_bytes;
  u32 link_count, link_lanes, max_operands;
  u32 slot_bytes, line_bytes;
  u32 flags, finished_target;
  u32 type, op, ranks, size, wide_size;
  float scale;
  u32 only_step;
  double factor;
};

struct Transfer {
  char *src, *dst;
  u64 count, tag;
  char* program;
  Link* link;
  const u64* views;
  u32 rounds, chunk_len, flags;
  u32 lanes, first_block, blocks;
};

constexpr u32 INLINE_TRANSFERS = 8;

struct TransferArgs {
  Args common;
  const Transfer* table;
  u64 count;
  Transfer few[INLINE_TRANSFERS];
};

struct PutArgs {
  u64* to;
  u64 count;
  u64 words[500];
};

static_assert(sizeof(Transfer) == 80 && __builtin_offsetof(Inbox, returned) == 384, "layout.go differs");
static_assert(sizeof(Inbox) == 512 && sizeof(Link) == 80 && sizeof(Args) == 216, "layout.go differs");
