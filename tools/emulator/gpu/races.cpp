// The race detector. It goes by what orders two accesses, not by the order in which they ran.
//
// Two warps race if they touch the same byte, one of them writes, they do not both use atomics, and
// neither a barrier nor a release and an acquire lie between. A volatile load is no atomic: without
// that order it may see an old value. The lanes of one warp are taken to be in step.
#include <memory>
#include <unordered_map>

#include "machine.h"

namespace {

u16 byte_mask(u64 address, u32 bytes) { return ((1u << bytes) - 1) << address % CHUNK; }

// Global memory: each chunk has a list of its accesses in this launch, for each kind of access.

struct Record {
  u32 previous, time;
  int warp, pc;
  u16 bytes;
};

constexpr u64 PAGE = 4096;
using Lists = std::array<u32, 3>;  // by Access: the index of the newest Record, or 0
using Page = std::array<Lists, PAGE / CHUNK>;

std::vector<Record> records;
std::unordered_map<u64, Page> pages;
u64 last_page_number;
Page* last_page;
std::unordered_map<u64, VectorClock> released;  // by the address of the atomic
int grid_warps;

Lists& lists_at(u64 address) {
  if (address / PAGE != last_page_number) last_page = &pages[last_page_number = address / PAGE];
  return (*last_page)[address % PAGE / CHUNK];
}

bool happened_before(const Record& record, const Warp& warp) {
  size_t index = record.warp - (warp.id - warp.index);
  bool same_block = index < warp.block->warps.size();
  return record.warp == warp.id ||
         (same_block && record.time < warp.seen[index]) ||
         (!warp.known.empty() && record.time < warp.known[record.warp]);
}

void join(VectorClock& clock, const VectorClock& other) {
  clock.resize(grid_warps);
  for (size_t i = 0; i < other.size(); i++) clock[i] = std::max(clock[i], other[i]);
}

void join(BlockClock& clock, const BlockClock& other) {
  for (size_t i = 0; i < other.size(); i++) clock[i] = std::max(clock[i], other[i]);
}

// Shared memory: of each warp, only the accesses between its last two synchronisations are kept.

SharedChunk& chunk_at(Warp& warp, u32 address) { return warp.block->chunks[address / CHUNK]; }

using Touches = std::array<Touch, MOST_WARPS>;

u16 by_others(const Touches& touches, const Warp& warp) {
  u16 mask = 0;
  for (int i = 0; i < int(warp.block->warps.size()); i++)
    mask |= i == warp.index || touches[i].time < warp.seen[i] ? 0 : touches[i].bytes;
  return mask;
}

u16 by_itself(const Touches& touches, const Warp& warp) {
  return touches[warp.index].time == warp.time ? touches[warp.index].bytes : 0;
}

void touch(Touches& touches, const Warp& warp, u16 mask) {
  touches[warp.index] = {warp.time, u16(mask | by_itself(touches, warp))};
}

void check_overwriting(Warp& warp, const SharedChunk& chunk, u16 mask) {
  if (chunk.async_reads)
    report(warp, "shared memory is written under a wgmma or TMA in flight", chunk.reader);
  if (mask & by_others(chunk.read, warp)) report(warp, "race in shared memory", chunk.reader);
  if (mask & by_others(chunk.written, warp)) report(warp, "race in shared memory", chunk.writer);
}

}  // namespace

void begin_race_detection(int warps) {
  records.assign(1, {});
  pages.clear();
  released.clear();
  last_page_number = ~u64(0);
  grid_warps = warps;
}

void note_global(Warp& warp, u64 address, u32 bytes, Access access) {
  Lists& lists = lists_at(address);
  u16 mask = byte_mask(address, bytes);
  for (Access earlier : {READ, WRITE, ATOMIC_ACCESS}) {
    if (earlier == access && access != WRITE) continue;
    for (u32 i = lists[earlier]; i; i = records[i].previous)
      if (records[i].bytes & mask && !happened_before(records[i], warp))
        report(warp, "race in global memory", records[i].pc);
  }
  Record& newest = records[lists[access]];
  if (lists[access] && newest.warp == warp.id && newest.time == warp.time && newest.pc == warp.pc) {
    newest.bytes |= mask;
  } else {
    records.push_back({lists[access], warp.time, warp.id, warp.pc, mask});
    lists[access] = records.size() - 1;
  }
}

u32 global_accesses() { return records.size(); }

void note_store_landed(Warp& warp, u64 address, u32 issued) {
  if (u32 newest = lists_at(address)[READ]; newest >= issued)
    report(warp, "global memory is read before its TMA store has arrived", records[newest].pc);
}

void note_synchronisation(Warp& warp, u64 address, bool acquire, bool release) {
  Block& block = *warp.block;
  if (acquire) join(warp.known, released[address]);
  if (release) {
    VectorClock& clock = released[address];
    join(clock, warp.known);
    for (const Warp& other : block.warps)
      clock[other.id] = std::max(clock[other.id], warp.seen[other.index]);
    clock[warp.id] = ++warp.time;
  }
}

void note_barrier(const std::vector<Warp*>& warps) {
  BlockClock seen = {};
  VectorClock known;
  for (Warp* warp : warps) {
    warp->seen[warp->index] = ++warp->time;
    join(seen, warp->seen);
    if (!warp->known.empty()) join(known, warp->known);
  }
  for (Warp* warp : warps) warp->seen = seen, warp->known = known;
}

// An mbarrier orders the accesses of its own block only.
void note_arrival(Warp& warp, MBarrier& mbarrier) {
  warp.seen[warp.index] = ++warp.time;
  join(mbarrier.arrived, warp.seen);
}

void note_phase_seen(Warp& warp, const MBarrier& mbarrier) { join(warp.seen, mbarrier.completed); }

// Triton has several warps store a value that they all hold. So a warp may read what it has itself
// stored, and a store that changes nothing disturbs nobody.

void note_shared_read(Warp& warp, u32 address, u32 bytes) {
  SharedChunk& chunk = chunk_at(warp, address);
  u16 mask = byte_mask(address, bytes);
  if (mask & chunk.arriving || warp.seen[chunk.mbarrier] < chunk.landed)
    report(warp, "shared memory is read before its copy is awaited", chunk.writer);
  if (mask & by_others(chunk.written, warp) & ~by_itself(chunk.written, warp))
    report(warp, "race in shared memory", chunk.writer);
  touch(chunk.read, warp, mask);
  chunk.reader = warp.pc;
}

void note_shared_write(Warp& warp, u32 address, u32 bytes, bool changes) {
  SharedChunk& chunk = chunk_at(warp, address);
  u16 mask = byte_mask(address, bytes);
  if (mask & chunk.arriving)
    report(warp, "shared memory is written under a copy in flight", chunk.writer);
  if (changes) check_overwriting(warp, chunk, mask);
  touch(chunk.written, warp, mask);
  chunk.writer = warp.pc;
  chunk.unfenced = warp.block->proxy_fences;
}

void note_copy_issued(Warp& warp, const Transfer& transfer) {
  SharedChunk& chunk = chunk_at(warp, transfer.address);
  u16 mask = byte_mask(transfer.address, transfer.bytes);
  check_overwriting(warp, chunk, mask);
  chunk.arriving |= mask;
  chunk.writer = warp.pc;
  chunk.unfenced = 0;
}

void note_copy_landed(Warp& warp, const Transfer& transfer, const MBarrier* mbarrier) {
  SharedChunk& chunk = chunk_at(warp, transfer.address);
  u16 mask = byte_mask(transfer.address, transfer.bytes);
  chunk.arriving &= ~mask;
  if (mbarrier)
    chunk.mbarrier = mbarrier->slot, chunk.landed = mbarrier->arrived[mbarrier->slot];
  else
    touch(chunk.written, warp, mask);
}

void note_async_read_issued(Warp& warp, u32 address) {
  note_shared_read(warp, address, CHUNK);
  SharedChunk& chunk = chunk_at(warp, address);
  if (chunk.unfenced == warp.block->proxy_fences)
    report(warp, "a wgmma or TMA reads a store with no proxy fence between", chunk.writer);
  chunk.async_reads++;
}

void note_async_read_finished(Warp& warp, u32 address) {
  SharedChunk& chunk = chunk_at(warp, address);
  touch(chunk.read, warp, 0xFFFF);
  chunk.async_reads--;
}
